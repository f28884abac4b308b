// The tensor-core kernel for transposed weights on sm_80 and later: the pipeline of large_tile.cuh
// in a tile that fits 99 KiB. Weights are decoded as they are stored, into buffers of
// [sum][outputs], and ldmatrix transposes them on their way to the tensor cores.
#include <stdexcept>

#include "kernels/linear.h"
#include "kernels/tile/large_tile.cuh"

namespace mxmm::cuda {
namespace {

using Warps =
    WarpGrid<transposed::kTokens, tile::kRows, transposed::kWarpTokens, transposed::kWarpRows>;

template <typename X, typename W>
__global__ void __launch_bounds__(Warps::kThreads, 1)
    transposed_kernel(const __grid_constant__ LinearParams params, const TileScheduler scheduler,
                      const int planes) {
  using Element = typename X::Element;
  using Mma = DenseMma<Element, Warps::kWarpTokens, Warps::kWarpRows, tile::kLargeStageK, true>;
  using Reader = AcrossRows<Share<W, Element, tile::kLargeStageK, Warps::kRows, Warps::kThreads>>;
  using Weights = DecodedWeights<Reader, typename Mma::CodeLayout>;
  constexpr Stage kLayout = transposed::kStage;
  extern __shared__ __align__(128) uint8_t shared[];

  Work work = scheduler.work(blockIdx.x);
  if (params.grouped() && !place_in_group<Warps::kTokens>(params, work)) return;
  const Ring ring(ptx::shared_address(shared), kLayout.bytes, tile::kMaxStages);
  View x = params.x.codes;
  Warps::WarpSums sums;
#pragma unroll 1
  for (int plane = 0; plane < planes; ++plane, x.data += params.x.rows * x.row_stride) {
    // The previous plane's last fetches and reads must not meet this one's first.
    ptx::wait_for_copies<0>();
    __syncthreads();
    add_products<Warps, Mma, Weights>(params, x, work, kLayout, ring, sums);
  }
  store_tile<Warps>(params, work, sums, Weights::kFactor, ring.first);
}

}  // namespace

void launch_transposed(const Queue& queue, const LinearParams& params, const Problem& problem,
                       const Plan& plan) {
  visit(params.x.format, [&](auto x) {
    visit(params.w.format, [&](auto w) {
      using X = decltype(x);
      using W = KernelFormat<decltype(w)>;
      if constexpr (has_kernel(Kernel::kTransposed, Warps::kTokens, X::kId, W::kId)) {
        launch_tiles<transposed_kernel<X, W>, Warps>(queue, params, problem, plan,
                                                     x_planes(problem, plan));
      } else {
        throw std::logic_error("mxmm: the plan names a kernel that wasn't built");
      }
    });
  });
}

}  // namespace mxmm::cuda
