#include "kernels/linear.h"

#include <type_traits>

namespace mxmm::cuda {

void linear(const Queue& queue, const LinearParams& params, const Problem& problem,
            const Plan& plan) {
  if (plan.kernel == Kernel::kGeneral) {
    launch_general(queue, params, problem, plan);
    return;
  }
  visit(problem.w_format, [&](auto format) {
    using W = decltype(format);
    if constexpr (std::is_same_v<W, Fp8Block>) {
      launch_mma<Fp8Group>(queue, params, problem, plan);  // see ScaleRows
    } else if constexpr (!std::is_same_v<W, Fp32>) {
      launch_mma<W>(queue, params, problem, plan);
    }
  });
}

}  // namespace mxmm::cuda
