#include <stdexcept>

#include "kernels/hopper/host.h"
#include "kernels/hopper/launch.h"
#include "kernels/launch.cuh"
#include "kernels/linear.h"
#include "plan/hopper.h"

namespace mxmm::hopper {
namespace {

__global__ void hopper_witness() {}

}  // namespace

bool can_load() {
  cudaFuncAttributes image{};
  return cuda::has_loaded(cudaFuncGetAttributes(&image, hopper_witness));
}

void launch(const cuda::Queue& queue, LinearParams params, const Problem& problem, const Plan& plan,
            void* workspace, const Fusion& fusion) {
  const int planes = x_planes(problem, plan);
  auto* after_sums = static_cast<uint8_t*>(workspace) + partial_sums_bytes(problem, plan);
  if (plan.reorders_x) {
    params.x = reorder(queue, params.x, planes, shape_of(problem, plan), after_sums, plan.overlap);
  }
  const Job job{
      params,    fusion,       shape_of(problem, plan),   layout_of(problem, plan), plan.deal,
      planes,    plan.overlap, keeps_sums(problem, plan), problem.invariant,        workspace,
      after_sums};
  const bool launched = visit(problem.w_format, [&](auto format) {
    using W = decltype(format);
    if constexpr (std::is_same_v<W, Fp32>) {
      return false;
    } else {
      return launch_format<cuda::KernelFormat<W>>(queue, job);
    }
  });
  if (!launched) throw std::logic_error("mxmm: the plan names a kernel that wasn't built");
}

}  // namespace mxmm::hopper
