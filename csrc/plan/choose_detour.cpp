// When a detour is faster than the best kernel on the operands as they are.
//
// Rewriting a weight costs a fixed time for each of its elements, and a faster kernel saves a time
// for each element and token. So most rules are a number of tokens.
#include <algorithm>

#include "plan/choose.h"
#include "plan/detour.h"

namespace mxmm {
namespace {

// A number of tokens that rises with the weight's size, since a small weight's copy stays in L2.
struct Threshold {
  int64_t small;
  int64_t large;

  int64_t at(const Problem& problem) const {
    constexpr double kLargeWeight = 32 << 20;  // elements
    const double size = static_cast<double>(problem.batches * problem.n) *
                        static_cast<double>(problem.k) / kLargeWeight;
    return small + static_cast<int64_t>(static_cast<double>(large - small) * std::min(size, 1.0));
  }
};

// Measured on an H100.
constexpr Threshold kHalvesTokens{128, 384};
constexpr Threshold kSwapTokens{16, 144};  // with fewer, planes are faster
constexpr int64_t kLeastExpandTokens = 2048;
// The general kernel is through so short a sum before the three launches of planes are.
constexpr int64_t kShortK = 256;
constexpr int64_t kFewOutputs = 1 << 18;
// By arithmetic, moving three planes of sums takes as long as this many of its terms.
constexpr int64_t kLeastPlanesK = 128;

// Estimates from the cards' data sheets. Folding moves 2.5 bytes for each weight and halves the
// time of its products, which pays from 400 tokens on an RTX 4090, and from 1000 on an L4 or L40S.
constexpr int64_t kLeastPortableFoldTokens = 1024;
// Expanding moves 4.5 bytes, and torch's matmul takes a third of the time. That pays from 250
// tokens on a B200 and 1100 on Thor, and a sum must be long enough to pay for its trip through
// fp32.
constexpr int64_t kLeastTorchTokens = 256;
constexpr int64_t kLeastSmallCardTorchTokens = 1024;
constexpr int kSmallCardSms = 64;
constexpr int64_t kLeastTorchK = 1024;

// Cards from Hopper on reach their full speed only through wgmma or tcgen05, but for sm_120's kin.
bool prefers_torch(const Problem& problem, const Device& device) {
  const int64_t least =
      device.whole_card().sms < kSmallCardSms ? kLeastSmallCardTorchTokens : kLeastTorchTokens;
  return device.arch >= 90 && device.arch / 10 != 12 && !device.has_wgmma && problem.m >= least &&
         problem.k >= kLeastTorchK;
}

bool pays_to_fold(const Problem& problem, const Device& device, const Plan& plan) {
  const int64_t tokens = typical_tokens(problem);
  if (plan.kernel != Kernel::kHopper) {
    return device.has_fast_fp8_mma() && !is_blackwell(plan.kernel) &&
           tokens >= kLeastPortableFoldTokens;
  }
  // Measured on an H100. The kernel's own folding gains from fast_accum, which removes its carry.
  const int bits = info(problem.w_format).code_bits;
  if (bits == 6 || problem.w_format == Format::kMxfp8E5m2) {
    return tokens >= (problem.fast_accum ? 1536 : 1024);
  }
  return tokens >= (bits == 8 ? 2560 : 5120) * int64_t{problem.fast_accum ? 3 : 1};
}

// Beside planes, which an fp16 weight would need too.
bool pays_to_swap(const Problem& problem) {
  const bool rewrites_w = problem.transposed || !info(problem.w_format).dense();
  return problem.w_format == Format::kFp16 ||
         problem.m > (rewrites_w ? kSwapTokens.at(problem) : kSwapTokens.small);
}

bool is_short(const Problem& problem) {
  return problem.k <= kShortK &&
         (problem.invariant || problem.n * problem.m <= kFewOutputs / problem.batches);
}

}  // namespace

std::optional<Detour> choose_detour(const Problem& problem, const Device& device,
                                    const Plan& plan) {
  if (plan.kernel == Kernel::kFewRows) return std::nullopt;
  const bool is_general = plan.kernel == Kernel::kGeneral;
  const int64_t tokens = typical_tokens(problem);
  if (!is_general && problem.w_aligned && tokens < kHalvesTokens.small) return std::nullopt;
  std::optional<Detour> found;
  const auto offer = [&](Way way, bool pays, bool by_torch = false) {
    if (found || !pays || problem.k == 0) return;
    const Detour detour = sized(problem, way, by_torch);
    if (obstacle(problem, device, detour) == nullptr) found = detour;
  };
  // These depend on the number of tokens, or on how the operands' roles are dealt.
  if (!problem.invariant && !(is_general && is_short(problem))) {
    const bool by_torch = prefers_torch(problem, device);
    offer(Way::kTorch, by_torch);
    offer(Way::kExpand, by_torch, true);
    offer(Way::kHalves, by_torch, true);
    offer(Way::kFold, pays_to_fold(problem, device, plan));
    offer(Way::kHalves, is_general || tokens >= kHalvesTokens.at(problem));
    offer(Way::kSwap, is_general && pays_to_swap(problem));
    offer(Way::kExpand, plan.kernel == Kernel::kHopper && problem.transposed &&
                            info(problem.w_format).code_bits == 6 && tokens >= kLeastExpandTokens);
  }
  offer(Way::kPlanes,
        is_general && !is_short(problem) && problem.k > kLeastPlanesK * planes_of_w(problem));
  if (found || is_general || problem.w_aligned) return found;
  const Detour slices = sized(problem, Way::kSlices);
  const bool is_whole = slices.outputs >= problem.n && slices.batches == problem.batches;
  return is_whole ? std::nullopt : std::optional(slices);
}

std::optional<Detour> next_detour(const Detour& outer, const Problem& slice, const Device& device,
                                  const Plan& plan) {
  if (outer.by_torch) return sized(slice, Way::kTorch);
  if (outer.way == Way::kSlices || plan.kernel == Kernel::kGeneral) return std::nullopt;
  return choose_detour(slice, device, plan);
}

std::vector<Detour> every_detour(const Problem& problem, const Device& device) {
  std::vector<Detour> detours;
  if (problem.k == 0) return detours;
  const auto halved = [](int64_t size) { return ceil_div(size, 2 * kSliceUnit) * kSliceUnit; };
  if (problem.invariant) {  // which leaves only the tokens' slices free
    if (auto chosen = choose_detour(problem, device, choose(problem, device))) {
      chosen->tokens = halved(chosen->tokens);
      detours.push_back(*chosen);
    }
    return detours;
  }
  for (int way = 0; way < kWayCount; ++way) {
    for (const bool by_torch : {false, true}) {
      Detour detour = sized(problem, static_cast<Way>(way), by_torch);
      detour.batches = ceil_div<int64_t>(detour.batches, 2);
      detour.tokens = halved(detour.tokens);
      detour.outputs = halved(detour.outputs);
      if (obstacle(problem, device, detour) == nullptr) detours.push_back(detour);
    }
  }
  return detours;
}

}  // namespace mxmm
