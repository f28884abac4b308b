#include "ops/gpu_linear.h"

#include <utility>

#include "kernels/quantize/quantize.h"
#include "ops/context.h"
#include "ops/detour.h"
#include "ops/native.h"
#include "ops/quantize.h"
#include "ops/staging.h"
#include "plan/activations.h"
#include "plan/remembered.h"

namespace mxmm::ops {

std::pair<Problem, Device> planner_input(const Problem& operands, const cuda::Queue* queue,
                                         Fp8Activations fp8, Invariance invariance) {
  Problem exact = operands;
  exact.invariant = invariance != Invariance::kNone;
  exact.invariant_in_n = invariance == Invariance::kRowsAndColumns;
  exact.fast_accum = fp8.fast_accum;
  Problem rounded = exact;
  rounded.x_format = Format::kFp8;
  rounded.quantizes_x = true;
  const auto device_of = [&](const Problem& problem) {
    return queue != nullptr ? device_for(*queue, problem) : Device{};
  };
  const bool rounds =
      fp8.wanted && (!fp8.only_if_faster || rounding_pays(exact, rounded, device_of(exact)));
  const Problem& problem = rounds ? rounded : exact;
  return {problem, device_of(problem)};
}

Course plan_on_gpu(const Problem& operands, const cuda::Queue& queue, Fp8Activations fp8,
                   const std::optional<Integers>& forced, Invariance invariance) {
  const auto [problem, device] = planner_input(operands, &queue, fp8, invariance);
  Plan plan;
  std::optional<Detour> detour;
  const char* reason = nullptr;
  if (!forced) {
    plan = choose_or_recall(problem, device);
    detour = choose_detour(problem, device, plan);
  } else if (forced->size() == kDetourIntegers) {
    detour = detour_from_integers(*forced);
    reason = obstacle(problem, device, *detour);
  } else {
    plan = plan_from_integers(*forced);
    reason = obstacle(problem, device, plan);
  }
  STD_TORCH_CHECK(reason == nullptr, "plan cannot run this problem: ", reason);
  return {problem, device, plan, detour};
}

void run_on_gpu(const Site& site, LinearParams& params, const Course& course) {
  const auto& [problem, device, plan, detour] = course;
  Workspaces workspaces(site);
  const Matrix out = params.out;
  const bool quantizes_after = is_packed_output(out.format) && (detour || !packs_outputs(plan));
  if (quantizes_after) {
    const View values = workspaces.take(out.batches, out.rows, 4 * out.columns, 4);
    params.out = {Format::kFp32, out.batches, out.rows, out.columns, values, {}, {}};
  }
  if (detour) {
    run_detour(site, params, problem, *detour);
  } else {
    run_plan(site, params, problem, plan);
  }
  if constexpr (kWithCuda) {
    if (quantizes_after) cuda::quantize(site.queue, params.out, out, default_recipe(out.format));
  }
}

}  // namespace mxmm::ops
