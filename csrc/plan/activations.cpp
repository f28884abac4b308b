#include "plan/activations.h"

#include "plan/choose_hopper.h"
#include "plan/detour.h"
#include "plan/remembered.h"

namespace mxmm {
namespace {

// The launch that quantises x and searches the weight's scales, in cycles of an H100's SM.
constexpr double kQuantizing = 6000;
constexpr double kQuantizedBytesPerCycle = 1800;
// The model errs, and a gain that is any smaller isn't worth the rounding.
constexpr double kLeastGain = 1.1;
// Up to here, decoding the weight sets the pace either way. Groups' blocks run longer, and gain.
constexpr int64_t kMostUnroundedTokens = 64;
// Where FP8 tensor cores are reached through mma.sync. An estimate: below it, memory sets the pace.
constexpr int64_t kLeastTileTokens = 256;
// Where the weight is folded through a workspace, on cards without wgmma.
constexpr int64_t kLeastDetourTokens = 2048;

double quantizing_cycles(const Problem& exact, bool searches) {
  const auto size = [](int64_t value) { return static_cast<double>(value); };
  const double tokens = size(exact.grouped ? 1 : exact.batches) * size(exact.m);
  const double x_bytes = tokens * (info(exact.x_format).code_bits / 8.0 + 1);
  const double scale_bytes =
      searches ? size(exact.batches) * size(exact.n) / info(exact.w_format).block : 0;
  return kQuantizing + (x_bytes + scale_bytes) * size(exact.k) / kQuantizedBytesPerCycle;
}

}  // namespace

bool rounding_pays(const Problem& exact, const Problem& rounded, const Device& device) {
  if (device.sms == 0 || exact.transposed || info(exact.w_format).dense()) return false;
  if (!device.has_wgmma && !device.has_fast_fp8_mma()) return false;
  if (typical_tokens(exact) <= 16 || (!exact.grouped && exact.m <= kMostUnroundedTokens))
    return false;
  const Plan before = choose_or_recall(exact, device);
  const Plan after = choose_or_recall(rounded, device);
  if (after.kernel == Kernel::kGeneral) return false;
  // As an fp32 x would, which then takes three planes.
  if (before.kernel == Kernel::kGeneral) return true;
  if (const auto detour = choose_detour(rounded, device, after);
      detour && detour->way == Way::kFold) {
    return device.has_wgmma || typical_tokens(exact) >= kLeastDetourTokens;
  }
  if (after.kernel == Kernel::kFp8Tile || after.kernel == Kernel::kBlackwellTile) {
    return device.has_fast_fp8_mma() && typical_tokens(exact) >= kLeastTileTokens;
  }
  if (before.kernel != Kernel::kHopper || after.kernel != Kernel::kHopper) return false;
  const double cycles =
      hopper::cycles(rounded, device, after) + quantizing_cycles(exact, folds(rounded, after));
  return kLeastGain * cycles < hopper::cycles(exact, device, before);
}

}  // namespace mxmm
