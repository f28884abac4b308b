#include "kernels/linear.h"

#include <type_traits>

#include "kernels/blackwell/launch.h"
#include "kernels/hopper/launch.h"

namespace mxmm::cuda {

void linear(const Queue& queue, const LinearParams& params, const Problem& problem,
            const Plan& plan, void* workspace, const Fusion& fusion) {
  switch (plan.kernel) {
    case Kernel::kGeneral:
      launch_general(queue, params, problem, plan);
      break;
    case Kernel::kFewRows:
      launch_few_rows(queue, params, plan.overlap);
      break;
    case Kernel::kDecodeRow:
      launch_decode_row(queue, params, problem, plan, fusion);
      break;
    case Kernel::kTransposed:
      launch_transposed(queue, params, problem, plan);
      break;
    case Kernel::kFp8Tile:
      launch_fp8_tile(queue, params, problem, plan);
      break;
    case Kernel::kHopper:
      if constexpr (hopper::kBuilt) hopper::launch(queue, params, problem, plan, workspace, fusion);
      break;
    case Kernel::kBlackwellTile:
    case Kernel::kBlackwellDecode:
      if constexpr (blackwell::kBuilt) blackwell::launch(queue, params, problem, plan);
      break;
    case Kernel::kDecode:
    case Kernel::kTile:
      visit(problem.w_format, [&](auto format) {
        using W = KernelFormat<decltype(format)>;
        if constexpr (!std::is_same_v<W, Fp32>) launch_mma<W>(queue, params, problem, plan, fusion);
      });
      break;
  }
}

}  // namespace mxmm::cuda
