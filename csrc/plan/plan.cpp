#include "plan/plan.h"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <stdexcept>

#include "plan/blackwell.h"
#include "plan/decode_row.h"
#include "plan/hopper.h"

namespace mxmm {
namespace {

// The mma kernels count bytes within a row in 32 bits.
constexpr int64_t kMaxMmaK = int64_t{1} << 28;

bool is_one_of(int value, std::initializer_list<int> allowed) {
  return std::find(allowed.begin(), allowed.end(), value) != allowed.end();
}

bool is_decode(const Plan& plan) {
  return plan.kernel == Kernel::kDecode || plan.kernel == Kernel::kBlackwellDecode;
}

int live_tokens(const Problem& problem, const Plan& plan) {
  return static_cast<int>(std::min<int64_t>(problem.m, plan.tokens));
}

const char* decode_obstacle(const Problem& problem, const Device& device, const Plan& plan) {
  if (plan.tall && !has_tall_passes(plan.tokens, x_format_of(problem, plan), problem.w_format)) {
    return "no such kernel has tall passes";
  }
  if (problem.grouped && !decode::takes_groups(plan.pass_rows()))
    return "that kernel takes no groups";
  if (!is_one_of(plan.split, {1, 2, 4, decode::kMaxSplit})) return "split must be 1, 2, 4 or 8";
  if (plan.split > 1 && !device.has_clusters()) return "a split needs clusters";
  if (plan.stages < decode::kMinStages || plan.stages > decode::kMaxStages) {
    return "the decode kernel doesn't take that many stages";
  }
  if (plan.stripes < 1 ||
      plan.stripes > ceil_div<int64_t>(problem.n, decode::unit_rows(plan.pass_rows()))) {
    return "there must be rows for each of the stripes";
  }
  if (plan.split > 1 && int64_t{plan.stripes} * plan.pass_rows() < problem.n) {
    return "a split needs stripes of one pass";
  }
  if (plan.prefetch_kib < 0 || plan.prefetch_kib > 64) return "a block prefetches at most 64 KiB";
  if (plan.lead < 0) return "lead must not be negative";
  return nullptr;
}

const char* tile_obstacle(const Device& device, const Plan& plan) {
  if (plan.kernel == Kernel::kFp8Tile && !device.has_fp8_mma()) {
    return "it needs FP8 tensor cores, from compute capability 8.9 on";
  }
  if (plan.stages < min_stages_of(plan) || plan.stages > tile::kMaxStages) {
    return "the tile kernel doesn't take that many stages";
  }
  return nullptr;
}

// Of a problem with groups.
double groups_in_use(const Problem& problem) {
  const auto groups = static_cast<double>(problem.batches);
  return groups * (1 - std::pow(1 - 1 / groups, static_cast<double>(problem.m)));
}

std::string describe_staging(const Problem& problem, const Plan& plan) {
  std::string steps;
  const auto add = [&](const std::string& step) {
    steps += (steps.empty() ? "; x is first " : ", then ") + step;
  };
  const Format x = x_format_of(problem, plan);
  const bool split = x_planes(problem, plan) == 2;
  if (problem.quantizes_x) add("quantised to fp8");
  if (x != problem.x_format && !split) add(std::string("expanded to ") + info(x).name);
  if (scales_x(problem, plan)) add("multiplied by the weight's row scales");
  if (split) add("split into two bf16 planes");
  if (plan.kernel == Kernel::kHopper && plan.reorders_x) add("reordered");
  const bool copies_w = !problem.w_aligned && !reads_in_place(plan.kernel);
  return steps + (copies_w ? "; w is first copied into aligned rows" : "");
}

}  // namespace

int64_t typical_tokens(const Problem& problem) {
  if (!problem.grouped) return problem.m;
  return std::llround(static_cast<double>(problem.m) / groups_in_use(problem));
}

int64_t token_tiles(const Problem& problem, int tile_tokens) {
  // Far more than can run either way; the cap only keeps products in range.
  if (!problem.grouped) {
    return std::min(problem.batches * ceil_div<int64_t>(problem.m, tile_tokens), int64_t{1} << 32);
  }
  const double mean = static_cast<double>(problem.m) / groups_in_use(problem);
  // Trained routers favour some experts, which adds to the spread that chance gives.
  const double spread = std::sqrt(mean) + 0.05 * mean;
  double tiles = mean / tile_tokens + 0.5;
  if (spread < tile_tokens) {
    tiles = 1;
    const auto most = static_cast<int>(std::ceil(mean + 4 * spread));
    for (int full = tile_tokens; full < most; full += tile_tokens) {
      tiles += std::erfc((full + 0.5 - mean) / spread / std::sqrt(2)) / 2;
    }
  }
  return static_cast<int64_t>(std::ceil(tiles * groups_in_use(problem) - 1e-6));
}

Format x_format_of(const Problem& problem, const Plan& plan) {
  const Format x = problem.x_format;
  const Format w = problem.w_format;
  if (reads_in_place(plan.kernel)) return x;
  if (is_blackwell(plan.kernel)) return blackwell::x_format_for(x, w);
  if (x == Format::kFp8Block) return Format::kFp8Group;  // each row gets a copy of its scales
  if (problem.transposed) {
    if (x == Format::kFp32 || !holds(Format::kBf16, x)) return x;
    // fp16 lacks the range for x times a row scale.
    const auto fits_fp16 = [](Format f) { return f != Format::kBf16 && holds(Format::kFp16, f); };
    return fits_fp16(x) && fits_fp16(w) && !problem.w_row_scales ? Format::kFp16 : Format::kBf16;
  }
  if (plan.kernel == Kernel::kHopper) {
    if (hopper::takes(x, w, false, problem.quantizes_x)) return x;
    if (x == Format::kFp16) return Format::kBf16;
  } else if (has_kernel(plan.kernel, plan.tokens, x, w)) {
    return x;
  }
  if (info(x).dense()) return x;
  if (info(w).dense()) return holds(w, x) ? w : x;
  // FP8 weights widen to fp16 in fewer instructions than to bf16.
  if (holds(Format::kFp16, x) && holds(Format::kFp16, w)) return Format::kFp16;
  return holds(Format::kBf16, x) ? Format::kBf16 : x;
}

int x_planes(const Problem& problem, const Plan& plan) {
  return problem.x_format == Format::kFp16 && x_format_of(problem, plan) == Format::kBf16 ? 2 : 1;
}

bool scales_x(const Problem& problem, const Plan& plan) {
  return problem.transposed && problem.w_row_scales && plan.kernel != Kernel::kGeneral;
}

bool folds(const Problem& problem, const Plan& plan) {
  return plan.kernel == Kernel::kHopper && hopper::shape_of(problem, plan).folds();
}

RowLayout x_layout_of(const Problem& problem, const Plan& plan) {
  return folds(problem, plan) ? RowLayout::kInterleaved : RowLayout::kPlain;
}

bool packs_outputs(const Plan& plan) {
  return is_decode(plan) || plan.kernel == Kernel::kDecodeRow || plan.kernel == Kernel::kHopper;
}

int min_stages_of(const Plan& plan) {
  if (is_decode(plan)) return decode::kMinStages;
  return plan.kernel == Kernel::kTransposed ? tile::kMaxStages : tile::min_stages(plan.tokens);
}

Stage stage_of(const Problem& problem, const Plan& plan) {
  if (is_blackwell(plan.kernel)) return blackwell::stage_of(problem, plan);
  if (plan.kernel == Kernel::kTransposed) return transposed::kStage;
  if (plan.kernel == Kernel::kFp8Tile) return fp8_tile::stage(plan.tokens);
  const FormatInfo& w = info(problem.w_format);
  if (plan.kernel == Kernel::kTile) {
    return tile::stage(w, plan.tokens, problem.scales_aligned);
  }
  return decode::stage(info(x_format_of(problem, plan)), w, plan.pass_rows(),
                       live_tokens(problem, plan), problem.scales_aligned);
}

int shared_bytes_of(const Problem& problem, const Plan& plan) {
  if (reads_in_place(plan.kernel)) return 0;
  if (plan.kernel == Kernel::kHopper) return hopper::layout_of(problem, plan).bytes;
  if (plan.kernel == Kernel::kDecodeRow) return decode_row::layout_of(problem, plan).bytes;
  if (plan.kernel == Kernel::kTransposed) return transposed::kSharedBytes;
  if (plan.kernel == Kernel::kFp8Tile) return fp8_tile::shared_bytes(plan.tokens, plan.stages);
  const Stage stage = stage_of(problem, plan);
  if (plan.kernel == Kernel::kBlackwellTile)
    return blackwell::tile_shared_bytes(stage, plan.tokens);
  if (is_decode(plan)) {
    return plan.stages * stage.bytes +
           (plan.split > 1
                ? decode::inbox_bytes(plan.pass_rows(), live_tokens(problem, plan), plan.split)
                : 0);
  }
  return tile::shared_bytes(info(problem.w_format), plan.tokens, stage, plan.stages);
}

const char* obstacle(const Problem& problem, const Device& device, const Plan& plan) {
  const bool is_hopper = plan.kernel == Kernel::kHopper;
  if (is_blackwell(plan.kernel)) {
    if (const char* reason = blackwell::obstacle(problem, device, plan)) return reason;
  } else if (!is_hopper &&
             !has_kernel(plan.kernel, plan.tokens, x_format_of(problem, plan), problem.w_format)) {
    return "no such kernel multiplies these formats exactly";
  }
  if (plan.kernel == Kernel::kGeneral) return nullptr;
  if (!is_hopper && problem.transposed != (plan.kernel == Kernel::kTransposed)) {
    return "that kernel sums in the weight's other direction";
  }
  if (problem.k == 0 || problem.k > kMaxMmaK) return "K is 0 or above 2^28";
  if (plan.kernel == Kernel::kFewRows) {
    return problem.grouped ? "that kernel takes no groups" : nullptr;
  }
  const char* reason = is_hopper ? hopper::obstacle(problem, device, plan)
                       : plan.kernel == Kernel::kDecodeRow
                           ? decode_row::obstacle(problem, device, plan)
                       : is_decode(plan) ? decode_obstacle(problem, device, plan)
                                         : tile_obstacle(device, plan);
  if (reason != nullptr) return reason;
  return shared_bytes_of(problem, plan) > device.shared_bytes ? "it needs too much shared memory"
                                                              : nullptr;
}

std::string describe(const Problem& problem, const Plan& plan) {
  if (plan.kernel == Kernel::kHopper) {
    return hopper::describe(problem, plan) + describe_staging(problem, plan);
  }
  if (plan.kernel == Kernel::kDecodeRow) {
    return decode_row::describe(problem, plan) + describe_staging(problem, plan);
  }
  if (plan.kernel == Kernel::kFewRows) {
    return "few_rows: fp32 without tensor cores, on the weight as it lies";
  }
  std::ostringstream text;
  if (plan.kernel == Kernel::kGeneral) {
    text << "general: fp32 without tensor cores, tiles of " << plan.tokens << " tokens x "
         << plan.tokens << " rows";
    return text.str() + describe_staging(problem, plan);
  }
  const std::string mma = is_blackwell(plan.kernel) ? std::string("block-scaled mma.sync (") +
                                                          blackwell::kind_of(problem) + ")"
                                                    : "mma.sync";
  if (is_decode(plan)) {
    text << "decode: " << mma << ", up to " << plan.tokens << " tokens a block, " << plan.stripes
         << " stripes in passes of " << plan.pass_rows() << " rows, K over "
         << decode::k_warps(plan.pass_rows()) << " warps";
    if (plan.split > 1) text << " of " << plan.split << " blocks";
  } else {
    const bool across = plan.kernel == Kernel::kTransposed;
    text << (across ? "transposed" : "tile") << ": " << mma
         << (plan.kernel == Kernel::kFp8Tile ? " on fp8 tensor cores" : "") << ", tiles of "
         << plan.tokens << " tokens x " << tile::kRows << (across ? " columns" : " rows");
  }
  text << ", " << plan.stages << " stages of K = " << stage_of(problem, plan).k << " in "
       << ceil_div(shared_bytes_of(problem, plan), 1024) << " KiB";
  return text.str() + describe_staging(problem, plan);
}

std::vector<int64_t> to_integers(const Plan& plan) {
  return {static_cast<int64_t>(plan.kernel),
          plan.tokens,
          plan.stages,
          plan.overlap ? 1 : 0,
          plan.split,
          plan.stripes,
          plan.prefetch_kib,
          plan.lead,
          plan.x_stages,
          plan.deal.pair,
          plan.deal.workers,
          plan.deal.sharers,
          plan.deal.band,
          plan.deal.prefetch,
          plan.deal.cluster,
          (plan.kernel == Kernel::kHopper ? plan.reorders_x : plan.tall) ? 1 : 0};
}

Plan plan_from_integers(const std::vector<int64_t>& integers) {
  const bool in_range = std::all_of(integers.begin(), integers.end(),
                                    [](int64_t value) { return value >= 0 && value <= INT32_MAX; });
  if (integers.size() != to_integers({}).size() || !in_range || integers[0] >= kKernelCount) {
    throw std::invalid_argument("plan is malformed; pass one that the planner made, or none");
  }
  const auto at = [&](size_t i) { return static_cast<int>(integers[i]); };
  // The last integer picks a variant of the plan's kernel.
  const bool is_hopper = static_cast<Kernel>(at(0)) == Kernel::kHopper;
  return {static_cast<Kernel>(at(0)),
          at(1),
          at(2),
          at(3) != 0,
          at(4),
          at(5),
          at(6),
          at(7),
          at(8),
          {at(9), at(10), at(11), at(12), at(13), at(14)},
          !is_hopper && at(15) != 0,
          is_hopper && at(15) != 0};
}

}  // namespace mxmm
