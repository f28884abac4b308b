// What each detour does and needs. Which one is fastest is in choose_detour.cpp.
#include "plan/detour.h"

#include <algorithm>
#include <stdexcept>

#include "plan/remembered.h"

namespace mxmm {
namespace {

// Beyond this only the general kernel runs.
constexpr int64_t kMostK = int64_t{1} << 28;
// Where sums need a workspace, slices are narrow enough for this many tokens.
constexpr int64_t kTokensAtOnce = 1024;

bool has_fp32_scales(Format format) { return info(format).scale_bits == 32; }

// Whether the 16-bit format `wide` holds every value of `format`, before the global scale.
bool fits(Format wide, Format format) {
  return info(format).dense() ? format == wide : holds(wide, format);
}

// The 16-bit format in which two operands would meet.
Format meeting_format(const Problem& problem) {
  const bool has_fp16 = problem.x_format == Format::kFp16 || problem.w_format == Format::kFp16;
  return has_fp16 ? Format::kFp16 : Format::kBf16;
}

// A sum across the blocks may round scales into its terms, as the kernels do.
bool may_round_w(const Problem& problem) {
  return problem.transposed && (has_fp32_scales(problem.w_format) || problem.w_row_scales);
}

// In bytes: a slice's workspaces for each of its outputs and tokens, and for each pair of them.
struct Needs {
  int64_t output = 0;
  int64_t token = 0;
  int64_t sum = 0;
};

Needs needs_of(const Problem& problem, Way way) {
  const int64_t row = row_bytes(RowLayout::kPlain, 2 * problem.k);
  const int64_t copy =
      row_bytes(RowLayout::kPlain, problem.k * info(problem.w_format).code_bits / 8);
  switch (way) {
    case Way::kSlices:
      return {copy};
    case Way::kExpand:
      return {row};
    case Way::kHalves:
      return halves_x(problem) ? Needs{0, row} : Needs{row};
    case Way::kFold:
      return {problem.k};
    case Way::kPlanes: {
      const int64_t x = planes_of_x(problem);
      const int64_t w = planes_of_w(problem);
      return {w > 1 ? w * row : 0, x > 1 ? x * row : 0, 4 * x * w};
    }
    case Way::kSwap:
      return {row, 0, 4};
    case Way::kTorch:
      return {0, info(problem.x_format).dense() ? 0 : row, 4};
  }
  return {};
}

// The extent of even slices of `size`, in whole units, each of which takes `bytes` for each index.
int64_t slice_of(int64_t size, int64_t bytes) {
  const auto units = ceil_div(size, kSliceUnit);
  const int64_t most =
      std::max<int64_t>(kWorkspaceBytes / std::max<int64_t>(bytes, 1) / kSliceUnit, 1);
  return ceil_div(units, ceil_div(units, most)) * kSliceUnit;
}

const char* way_obstacle(const Problem& problem, Way way) {
  const Format x = problem.x_format;
  const Format w = problem.w_format;
  const Format wide = meeting_format(problem);
  switch (way) {
    case Way::kSlices:
      return nullptr;
    case Way::kExpand:
      if (wide == Format::kFp16 && may_round_w(problem)) return "fp16 lacks the range";
      return fits(wide, x) && (fits(wide, w) || (!info(w).dense() && may_round_w(problem)))
                 ? nullptr
                 : "16 bits don't hold these operands";
    case Way::kHalves: {
      const bool is_needed =
          halves_x(problem)
              ? info(x).scale_bits == 8 && !fits(wide, x) && !may_round_w(problem)
              : x == Format::kFp16 && !info(w).dense() &&
                    (may_round_w(problem) || (!fits(wide, w) && fits(Format::kBf16, w)));
      return is_needed ? nullptr : "no operand needs a power of two to fit fp16";
    }
    case Way::kFold:
      return problem.quantizes_x && info(w).scale_bits == 8 && !problem.transposed
                 ? nullptr
                 : "only byte scales are folded, and only for activations that ask for it";
    case Way::kPlanes: {
      const bool is_needed = x == Format::kFp32 || has_fp32_scales(x) ||
                             (info(w).dense() && !fits(w, x)) || w == Format::kFp32;
      return is_needed ? nullptr : "no operand needs planes";
    }
    case Way::kSwap: {
      const bool takes_w = fits(wide, w) || (!info(w).dense() && may_round_w(problem));
      const bool has_range = wide == Format::kBf16 || !may_round_w(problem);
      return has_fp32_scales(x) && takes_w && has_range && !problem.grouped
                 ? nullptr
                 : "only fp32 block scales on the left are swapped, with a weight that 16 bits "
                   "hold";
    }
    case Way::kTorch:
      return w == wide && fits(wide, x) && problem.w_aligned && !may_round_w(problem) &&
                     !problem.grouped
                 ? nullptr
                 : "torch's matmul is given a dense, aligned weight and no groups";
  }
  return nullptr;
}

std::string steps_of(const Problem& problem, const Detour& detour) {
  const Problem slice = slice_problem(problem, detour);
  const auto expanded = [](const char* name, Format format) {
    return std::string("; ") + name + " is first expanded to " + info(format).name;
  };
  switch (detour.way) {
    case Way::kSlices:
      return "";
    case Way::kExpand:
      return expanded("w", slice.w_format);
    case Way::kHalves:
      return expanded(halves_x(problem) ? "x" : "w", Format::kFp16) + " under a power of two";
    case Way::kFold:
      return "; w's block scales are first folded into fp8";
    case Way::kPlanes: {
      const bool x = planes_of_x(problem) > 1;
      const bool w = planes_of_w(problem) > 1;
      return std::string(x && w ? "; x and w are"
                         : x    ? "; x is"
                                : "; w is") +
             " first split into three bf16 planes";
    }
    case Way::kSwap:
      return (slice.x_format == problem.w_format ? "" : expanded("w", slice.x_format)) +
             "; x and w are swapped, and the result is transposed";
    case Way::kTorch:
      return info(problem.x_format).dense() ? "" : expanded("x", problem.w_format);
  }
  return "";
}

}  // namespace

int planes_of_x(const Problem& problem) { return fits(Format::kBf16, problem.x_format) ? 1 : 3; }

int planes_of_w(const Problem& problem) {
  const Format w = problem.w_format;
  if (info(w).dense()) return w == Format::kBf16 ? 1 : 3;
  // The kernels would round these scales to bf16, which is no way to treat fp32.
  return problem.x_format == Format::kFp32 && problem.transposed && has_fp32_scales(w) ? 3 : 1;
}

bool halves_x(const Problem& problem) { return problem.w_format == Format::kFp16; }

Problem slice_problem(const Problem& problem, const Detour& detour) {
  Problem slice = problem;
  if (!problem.grouped) slice.batches = std::min(problem.batches, detour.batches);
  slice.m = std::min(problem.m, detour.tokens);
  slice.n = std::min(problem.n, detour.outputs);
  if (detour.way == Way::kSlices) return slice;
  if (problem.transposed) slice.w_row_scales = false;
  slice.quantizes_x = detour.way == Way::kFold;
  const auto rewrite_w = [&](Format format) {
    slice.w_format = format;
    slice.w_aligned = slice.scales_aligned = true;
    slice.w_contiguous = false;  // rows may be padded
  };
  switch (detour.way) {
    case Way::kExpand:
      rewrite_w(meeting_format(problem));
      break;
    case Way::kHalves:
      slice.x_format = Format::kFp16;
      if (!halves_x(problem)) rewrite_w(Format::kFp16);
      break;
    case Way::kFold:
      rewrite_w(problem.w_format == Format::kMxfp8E5m2 ? Format::kFp8E5m2 : Format::kFp8);
      break;
    case Way::kPlanes:
      slice.m *= planes_of_x(problem);
      slice.n *= planes_of_w(problem);
      if (planes_of_x(problem) > 1) slice.x_format = Format::kBf16;
      if (planes_of_w(problem) > 1) rewrite_w(Format::kBf16);
      break;
    case Way::kSwap:
      std::swap(slice.m, slice.n);
      slice.x_format = meeting_format(problem);
      slice.transposed = false;
      rewrite_w(problem.x_format);
      break;
    case Way::kSlices:
    case Way::kTorch:
      break;
  }
  return slice;
}

Detour sized(const Problem& problem, Way way, bool by_torch) {
  const Needs needs = needs_of(problem, way);
  // Under invariance the weight's slices decide the order of summation, so they ignore the tokens.
  const int64_t tokens = problem.invariant ? kSliceUnit : std::min(problem.m, kTokensAtOnce);
  const int64_t matrices = problem.grouped ? problem.batches : 1;
  Detour detour{way, problem.batches};
  detour.by_torch = by_torch;
  detour.outputs = slice_of(problem.n, std::max(matrices * needs.output, tokens * needs.sum));
  const int64_t outputs = std::min(detour.outputs, ceil_div<int64_t>(problem.n, 8) * 8);
  const int64_t token_bytes = std::max(needs.token, outputs * needs.sum);
  detour.tokens = token_bytes > 0 ? slice_of(problem.m, token_bytes)
                                  : ceil_div(problem.m, kSliceUnit) * kSliceUnit;
  if (problem.grouped) return detour;
  const int64_t bytes = std::max(
      {outputs * needs.output, int64_t{1}, std::min(detour.tokens, problem.m) * token_bytes});
  detour.batches = std::clamp<int64_t>(kWorkspaceBytes / bytes, 1, problem.batches);
  return detour;
}

const char* obstacle(const Problem& problem, const Device& device, const Detour& detour) {
  if (problem.k == 0 || problem.k > kMostK) return "K is 0 or above 2^28";
  if (std::min({detour.batches, detour.tokens, detour.outputs}) < 1 ||
      detour.tokens % kSliceUnit != 0 || detour.outputs % kSliceUnit != 0) {
    return "slices are multiples of 128 tokens and outputs";
  }
  if (const char* reason = way_obstacle(problem, detour.way)) return reason;
  if (detour.way == Way::kFold && !device.has_fp8_mma()) return "folding needs FP8 tensor cores";
  const Detour largest = sized(problem, detour.way);
  if (detour.batches > largest.batches || detour.tokens > largest.tokens ||
      detour.outputs > largest.outputs) {
    return "the slices are too large";
  }
  if (!detour.by_torch) return nullptr;
  if (detour.way != Way::kExpand && detour.way != Way::kHalves) return "its slices are not dense";
  return way_obstacle(slice_problem(problem, detour), Way::kTorch);
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as ops/detour.cpp goes
std::string describe(const Problem& problem, const Device& device, const Detour& detour) {
  const Problem slice = slice_problem(problem, detour);
  std::string text = "torch: its matmul, with fp32 results";
  if (detour.way != Way::kTorch) {
    const Plan plan = choose_or_recall(slice, device);
    const std::optional<Detour> next = next_detour(detour, slice, device, plan);
    text = next ? describe(slice, device, *next) : describe(slice, plan);
  }
  if (problem.quantizes_x && !slice.quantizes_x) text += "; x is first quantised to fp8";
  text += steps_of(problem, detour);
  const int64_t slices = (problem.grouped ? 1 : ceil_div(problem.batches, detour.batches)) *
                         ceil_div(problem.m, detour.tokens) * ceil_div(problem.n, detour.outputs);
  return slices > 1 ? text + ", in " + std::to_string(slices) + " slices" : text;
}

std::vector<int64_t> to_integers(const Detour& detour) {
  return {static_cast<int64_t>(detour.way), detour.batches, detour.tokens, detour.outputs,
          detour.by_torch ? 1 : 0};
}

Detour detour_from_integers(const std::vector<int64_t>& integers) {
  if (integers.size() != kDetourIntegers || integers[0] < 0 || integers[0] >= kWayCount) {
    throw std::invalid_argument("plan is malformed; pass one that the planner made, or none");
  }
  return {static_cast<Way>(integers[0]), integers[1], integers[2], integers[3], integers[4] != 0};
}

}  // namespace mxmm
