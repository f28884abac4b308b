// What decides the order in each kernel:
//
//   hopper      The blocks that share K, and whether x is reordered.
//               A column of wgmma doesn't depend on the instruction's
//               width, so tiles, rings and pairs are free. The summing kernel's shares follow from
//               the number of tiles, and the swapped tile applies the global scales the other way.
//   decode      Tokens and tall passes, which deal K to the warps, and the split. Stripes are free.
//   fp8 tile    Nothing, and the same for the transposed kernel.
//   general     The tile, whose panels of K are summed apart.
#include "plan/invariant.h"

#include "plan/hopper.h"

namespace mxmm {
namespace {

// A block that shares a sum starts and gathers for each tile, which the cost model puts at about
// 600 columns of a full tile. With fewer than these to multiply, many tokens would lose too much.
constexpr int64_t kLeastSharedK = 2048;

// A narrow weight's tiles leave most SMs idle while tokens are few. Splitting K fills them, at a
// price that many tokens then pay too. Clusters of 3 fit too few SMs.
int hopper_split(const Problem& problem, const Device& device) {
  if (problem.grouped || problem.invariant_in_n) return 1;
  const auto tiles = ceil_div<int64_t>(problem.n, hopper::kRows);
  if (4 * tiles <= device.sms_for_large_clusters() && problem.k >= 4 * kLeastSharedK) return 4;
  return 2 * tiles <= device.sms && problem.k >= 2 * kLeastSharedK ? 2 : 1;
}

// Whether a kernel's smallest plan can run a full tile, and so any number of tokens.
bool can_run(Problem problem, const Device& device, Kernel kernel, int tokens) {
  problem.batches = 1;
  problem.m = tokens;
  Plan plan;
  plan.kernel = kernel;
  plan.tokens = tokens;
  plan.stages = plan.x_stages =
      kernel == Kernel::kHopper ? hopper::kMinStages : min_stages_of(plan);
  plan.stripes = plan.deal.workers = 1;
  return obstacle(problem, device, plan) == nullptr;
}

}  // namespace

bool SumOrder::admits(const Problem& problem, const Plan& plan) const {
  if (plan.kernel != kernel || plan.tokens != tokens.value_or(plan.tokens)) return false;
  if (kernel != Kernel::kHopper) return plan.split == split && !plan.tall;
  return plan.deal.cluster == split && !plan.deal.needs_summing() && !plan.reorders_x &&
         !hopper::shape_of(problem, plan).swapped();
}

std::optional<SumOrder> required_order(const Problem& problem, const Device& device) {
  if (!problem.invariant) return std::nullopt;
  const auto runs = [&](Kernel kernel, int tokens) {
    return can_run(problem, device, kernel, tokens);
  };
  if (runs(Kernel::kHopper, 64)) {
    // A server may move a request between green contexts of different sizes.
    return SumOrder{Kernel::kHopper, std::nullopt, hopper_split(problem, device.whole_card())};
  }
  if (runs(Kernel::kTransposed, transposed::kTokens)) return SumOrder{Kernel::kTransposed, {}};
  const bool has_fp8_tile = runs(Kernel::kFp8Tile, 64);
  // The widest decode kernel lies halfway: the tile kernels waste most of their work, and most SMs,
  // on few tokens, and the narrower ones decode each weight too often for many.
  if (!has_fp8_tile || !device.has_fast_fp8_mma()) {
    for (const int tokens : {32, 16}) {
      if (runs(Kernel::kDecode, tokens)) return SumOrder{Kernel::kDecode, tokens};
    }
  }
  return has_fp8_tile ? SumOrder{Kernel::kFp8Tile, {}} : SumOrder{Kernel::kGeneral, 64};
}

}  // namespace mxmm
