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

#include "kernels/launch.cuh"
#include "kernels/tile/store_tile.cuh"
#include "kernels/warp/mma.cuh"
#include "plan/plan.h"

namespace mxmm::cuda {

// Dense weights travel in the stages, after the tokens.
template <typename Layout, int Rows, int Threads>
class CopiedWeights {
 public:
  static constexpr float kFactor = 1;

  __device__ CopiedWeights(const Matrix& w, const Work& work, const Stage& layout,
                           const Ring& /*ring*/)
      : loader_(layout.codes_offset) {
    loader_.aim(w.codes, work.batch, work.first_row, work.rows, 0, static_cast<int>(w.columns) * 2);
  }
  __device__ void start() {}
  __device__ void fetch(uint32_t stage) { loader_.fetch(stage); }
  __device__ uint32_t prepare(uint32_t stage) { return stage; }

 private:
  RowLoader<Layout, Rows, Threads> loader_;
};

// Packed weights go through registers to two buffers that follow the stages.
template <typename W, typename Element, typename Layout, int Rows, int Threads>
class DecodedWeights {
  static constexpr int kStageK = tile::kLargeStageK;
  using ThreadPiece = Piece<W, Element>;
  using ScaleBits = typename ThreadPiece::ScaleBits;
  static constexpr int kThreadsPerRow = kStageK / ThreadPiece::kColumns;
  static constexpr int kRowStep = Threads / kThreadsPerRow;
  static constexpr int kPieces = Rows / kRowStep;

 public:
  static constexpr float kFactor = ThreadPiece::kFactor;

  __device__ DecodedWeights(const Matrix& w, const Work& work, const Stage& layout,
                            const Ring& ring)
      : buffers_(ring.end - layout.codes_offset, Rows * Layout::kRowBytes, 2),
        buffer_(buffers_.first) {
    const int row = threadIdx.x / kThreadsPerRow;
    const int k = threadIdx.x % kThreadsPerRow * ThreadPiece::kColumns;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      // Rows past the end repeat the last one; nobody stores their sums.
      const int n = work.first_row + min(row + i * kRowStep, work.rows - 1);
      codes_[i] = w.codes.row(work.batch, n) + k * W::Element::kBits / 8;
      scales_[i] = w.scales.row(work.batch, n) + ScaleRows<W>::byte_of(k);
    }
    k_left_ = static_cast<int>(w.columns) - k;
    to_ = layout.codes_offset + Layout::offset(row, 2 * k);
  }

  __device__ void start() { load(); }
  __device__ void fetch(uint32_t /*stage*/) {}

  // Decodes the next step's weights, and says where the mma will find them after a barrier.
  __device__ uint32_t prepare(uint32_t /*stage*/) {
    buffer_ = buffers_.after(buffer_);
    expand(buffer_);
    load();
    return buffer_;
  }

 private:
  __device__ void load() {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      pieces_[i] = {};
      if (k_left_ > 0) {
        pieces_[i].codes = ptx::load_ahead(codes_[i]);
        if constexpr (W::kHasScales)
          pieces_[i].scales = *reinterpret_cast<const ScaleBits*>(scales_[i]);
      }
      codes_[i] += kStageK * W::Element::kBits / 8;
      scales_[i] += ScaleRows<W>::byte_of(kStageK);
    }
    k_left_ -= kStageK;
  }

  __device__ void expand(uint32_t buffer) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
#pragma unroll
      for (int index = 0; index < ThreadPiece::kColumns / 8; ++index) {
        uint32_t pairs[4];
        pieces_[i].template unpack<true>(index, pairs);
        ptx::store_shared(buffer + (to_ ^ index * kChunkBytes) + i * kRowStep * Layout::kRowBytes,
                          uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
      }
    }
  }

  Ring buffers_;
  uint32_t buffer_;
  ThreadPiece pieces_[kPieces];
  const uint8_t* codes_[kPieces];
  const uint8_t* scales_[kPieces];
  int k_left_;
  uint32_t to_;
};

template <typename W>
constexpr Stage kLargeStage = tile::stage(kInfo<W>, tile::kLargeTokens, true);

template <typename X, typename W, typename Warps>
__global__ void __launch_bounds__(Warps::kThreads, 1)
    large_tile_kernel(const __grid_constant__ LinearParams params, const TileScheduler scheduler) {
  constexpr int kStages = tile::kMaxStages;
  constexpr int kStageK = tile::kLargeStageK;
  constexpr Stage kLayout = kLargeStage<W>;
  using Mma = WarpMma<X, X, Warps::kWarpTokens, Warps::kWarpRows, kStageK>;
  using Layout = typename Mma::CodeLayout;
  using Weights = std::conditional_t<
      W::kDense, CopiedWeights<Layout, Warps::kRows, Warps::kThreads>,
      DecodedWeights<W, typename X::Element, Layout, Warps::kRows, Warps::kThreads>>;
  extern __shared__ __align__(128) uint8_t shared[];

  const Work work = scheduler.work(blockIdx.x);
  const int k = static_cast<int>(params.w.columns);
  const Ring ring(ptx::shared_address(shared), kLayout.bytes, kStages);
  const Mma mma(kLayout, Warps::token(), Warps::row(), 0);
  Weights weights(params.w, work, kLayout, ring);
  RowLoader<typename Mma::XLayout, Warps::kTokens, Warps::kThreads> x(0);
  x.aim(params.x.codes, work.batch, work.first_token, work.tokens, 0, k * 2);
  const auto fetch = [&](uint32_t stage) {
    x.fetch(stage);
    weights.fetch(stage);
    ptx::commit_copies();
  };

  ptx::wait_for_predecessor();
  weights.start();
  uint32_t free_stage = ring.first;
#pragma unroll 1
  for (int i = 1; i < kStages; ++i, free_stage += kLayout.bytes) fetch(free_stage);
  typename Mma::Slab slab{ring.first, weights.prepare(ring.first)};
  ptx::wait_for_copies<kStages - 2>();
  __syncthreads();

  typename Mma::Group group = mma.unpack(slab, 0);
  typename Warps::WarpSums sums;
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
  store_tile<Warps>(params, work, sums, Weights::kFactor, ring.first);
}

}  // namespace mxmm::cuda
