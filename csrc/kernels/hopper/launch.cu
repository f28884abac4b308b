#include <stdexcept>

#include "kernels/hopper/host.h"
#include "kernels/hopper/launch.h"
#include "kernels/linear.h"
#include "plan/hopper.h"

namespace mxmm::hopper {
namespace {

__global__ void hopper_witness() {}

}  // namespace

bool can_load() {
  cudaFuncAttributes image{};
  const bool loaded = cudaFuncGetAttributes(&image, hopper_witness) == cudaSuccess;
  cudaGetLastError();
  return loaded;
}

void launch(const cuda::Queue& queue, const LinearParams& params, const Problem& problem,
            const Plan& plan, void* partial_sums) {
  const Job job{
      params,       plan.tokens, layout_of(problem, plan), plan.deal, x_planes(problem, plan),
      plan.overlap, partial_sums};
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
