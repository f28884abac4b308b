// The tile kernel for hundreds of tokens: one block of 256 tokens x 128 rows on each SM.
//
// On Hopper mma.sync holds the warp scheduler while it runs, so every instruction spent on decoding
// adds to the time. Here a block decodes each packed weight once for all its tokens: threads load
// pieces into registers a step ahead, and decode them into one of two buffers in shared memory.
// From there on the product is a dense one.
//
// The one barrier of a step comes before its last group, so that the tensor cores have work queued
// while the next stage is first read:
//
//   step i:  groups 0-2, decode weights i + 1 | stage i + 1 is in, barrier | group 3, refill i - 1
#pragma once

#include "kernels/groups.cuh"
#include "kernels/launch.cuh"
#include "kernels/tile/store_tile.cuh"
#include "kernels/tile/weights.cuh"
#include "kernels/warp/mma.cuh"
#include "plan/plan.h"

namespace mxmm::cuda {

// Adds the products of the work's tokens, as `tokens` views them, and its weights. Nothing is read
// before the predecessor has ended. Copies of zeros may still be on their way to the ring
// afterwards.
template <typename Warps, typename Mma, typename Weights>
__device__ void add_products(const LinearParams& params, const View& tokens, const Work& work,
                             const Stage& layout, const Ring& ring,
                             typename Warps::WarpSums& sums) {
  constexpr int kStages = tile::kMaxStages;
  constexpr int kStageK = tile::kLargeStageK;
  const int k = static_cast<int>(params.k());
  const Mma mma(layout, Warps::token(), Warps::row(), 0);
  Weights weights(params.w, work, layout, ring);
  RowLoader<typename Mma::XLayout, Warps::kTokens, Warps::kThreads> x(0);
  x.aim(tokens, work.batch, work.first_token, work.tokens, 0, k * 2);
  const auto fetch = [&](uint32_t stage) {
    x.fetch(stage);
    weights.fetch(stage);
    ptx::commit_copies();
  };

  ptx::wait_for_predecessor();
  weights.start();
  uint32_t free_stage = ring.first;
#pragma unroll 1
  for (int i = 1; i < kStages; ++i, free_stage += layout.bytes) fetch(free_stage);
  typename Mma::Slab slab{ring.first, weights.prepare(ring.first)};
  ptx::wait_for_copies<kStages - 2>();
  __syncthreads();

  typename Mma::Group group = mma.unpack(slab, 0);
  const auto advance = [&](int index) {
    const typename Mma::Group next = mma.unpack(slab, index);
    Mma::multiply(group, sums);
    group = next;
  };
#pragma unroll 1
  for (int k_left = k; k_left > 0; k_left -= kStageK) {
#pragma unroll
    for (int index = 1; index < kStageK / Mma::kGroupK; ++index) advance(index);
    const uint32_t stage = slab.x_stage;
    slab = {ring.after(stage), weights.prepare(ring.after(stage))};
    ptx::wait_for_copies<kStages - 3>();
    __syncthreads();
    advance(0);
    fetch(free_stage);
    free_stage = stage;
  }
}

template <typename W>
constexpr Stage kLargeStage = tile::stage(kInfo<W>, tile::kLargeTokens, true);

template <typename X, typename W, typename Warps>
__global__ void __launch_bounds__(Warps::kThreads, 1)
    large_tile_kernel(const __grid_constant__ LinearParams params, const TileScheduler scheduler) {
  constexpr int kStageK = tile::kLargeStageK;
  constexpr Stage kLayout = kLargeStage<W>;
  using Mma = WarpMma<X, X, Warps::kWarpTokens, Warps::kWarpRows, kStageK>;
  using Layout = typename Mma::CodeLayout;
  using Reader = AlongRows<Share<W, typename X::Element, Warps::kRows, kStageK, Warps::kThreads>>;
  using Weights =
      std::conditional_t<W::kDense, CopiedWeights<Layout, Warps::kRows, Warps::kThreads>,
                         DecodedWeights<Reader, Layout>>;
  extern __shared__ __align__(128) uint8_t shared[];

  Work work = scheduler.work(blockIdx.x);
  if (params.grouped() && !place_in_group<Warps::kTokens>(params, work)) return;
  const Ring ring(ptx::shared_address(shared), kLayout.bytes, tile::kMaxStages);
  typename Warps::WarpSums sums;
  add_products<Warps, Mma, Weights>(params, params.x.codes, work, kLayout, ring, sums);
  store_tile<Warps>(params, work, sums, Weights::kFactor, ring.first);
}

}  // namespace mxmm::cuda
