// The kernel for few tokens, whose time is that of reading the weights.
//
// A block owns a stripe of weight rows and walks it in passes. Its 8 warps each take a slab of 32
// rows from every stage, side by side along K and stacked along the rows:
//
//   8 tokens: [0 1 2 3 4 5 6 7]     16 tokens: [0 1 2 3]     32 tokens: [0 1], four high
//                                              [4 5 6 7]
//
// Tall passes give 8 and 16 tokens the arrangement of twice as many.
//
// The cp.async ring runs on across passes. At the end of a pass the warps' sums meet in shared
// memory and are added in a fixed order. Where a matrix has too few rows to occupy every SM, a
// cluster of blocks shares a stripe, each taking a part of K.
//
// The steps of a Fusion lie before and after the main loop, and are chosen at run time.
#pragma once

#include "kernels/decode/fused.cuh"
#include "kernels/decode/reducer.cuh"
#include "kernels/launch.cuh"
#include "kernels/scheduler.cuh"
#include "kernels/warp/mma.cuh"
#include "plan/plan.h"
#include "ptx/grid.cuh"

namespace mxmm::cuda {

constexpr int kDecodeThreads = decode::kWarps * 32;

struct DecodeConfig {
  Stage stage;
  int stages;
  int split_log2;
  int shares_log2;  // of a pass; see Reducer
  int steps;        // stages per pass in each block
  int prefetch_k;
  int lead;
  Fused fused;
};

// Brings `k` columns of a pass into L2. The kernel before ours may still be writing the weights,
// but L2 is coherent and what is read here is thrown away: it lands in a stage that the ring fills
// only after these copies are done. A copy with a 256-byte hint measured faster than prefetch
// instructions.
template <typename W, int Rows>
__device__ void prefetch_weights(const Matrix& w, const Work& pass, RowView order, int first_k,
                                 int k, uint32_t unused_stage) {
  constexpr int kThreadsPerRow = kDecodeThreads / Rows;
  constexpr int kBits = W::Element::kBits;
  const int row = threadIdx.x / kThreadsPerRow;
  if (row >= pass.rows || k <= 0) return;
  const auto touch = [&](const uint8_t* from, int bytes, int slot) {
    const int at = static_cast<int>(-reinterpret_cast<uintptr_t>(from) % kChunkBytes) +
                   threadIdx.x % kThreadsPerRow * 256;
    ptx::copy_async(unused_stage + (slot * kDecodeThreads + threadIdx.x) * kChunkBytes, from + at,
                    at + kChunkBytes <= bytes, false);
  };
  const uint32_t stored = order.stored(pass.first_row + row);
  touch(w.codes.row(pass.batch, stored) + first_k / 8 * kBits, k / 8 * kBits, 0);
  if constexpr (W::kHasScales) {
    using Scales = ScaleRows<W>;
    if (Scales::holder(w, pass.first_row, row, order) != row) return;
    touch(Scales::start(w, pass.batch, stored) + Scales::byte_of(first_k), Scales::byte_of(k), 1);
  }
}

// The wait for copies takes a constant, so empty groups make every ring look like the longest.
__device__ __forceinline__ void pad_ring(int stages) {
#pragma unroll
  for (int i = decode::kMinStages; i < decode::kMaxStages; ++i) ptx::commit_copies_if(stages <= i);
}

// The groups, empty ones included, that first fill the ring.
__device__ __forceinline__ int groups_in_ring(int stages) {
  return (stages - 1) * (1 + decode::kMaxStages - stages);
}

// Multiplies a slab, of which the first `rows` and LiveTokens exist, by the shortest route that is
// right for it. Every route takes all the turns of `meanwhile`.
template <int SlabK, int PassRows, int LiveTokens, typename Mma, int Tokens, typename Meanwhile>
__device__ void multiply_rows(const Mma& mma, const typename Mma::Slab& slab, int rows,
                              Sums<Tokens, decode::kWarpRows>& sums, const Meanwhile& meanwhile) {
  constexpr int kTiles = decode::kWarpRows / 16;
  constexpr int kUnitRows = decode::unit_rows(PassRows);
  if (PassRows > decode::kWarpRows && rows <= 0) {
#pragma unroll
    for (int turn = 0; turn < SlabK / Mma::kGroupK; ++turn) meanwhile(turn);
    return;
  }
  if constexpr (Mma::kHasShortcut) {
    if (__builtin_expect(!Mma::has_small_scales(slab, rows), 0)) {
      multiply_slab<SlabK, kTiles, false, LiveTokens>(mma, slab, sums, meanwhile);
      return;
    }
  }
  if (kUnitRows < decode::kWarpRows && rows <= kUnitRows) {
    multiply_slab<SlabK, kUnitRows / 16, Mma::kHasShortcut, LiveTokens>(mma, slab, sums, meanwhile);
  } else {
    multiply_slab<SlabK, kTiles, Mma::kHasShortcut, LiveTokens>(mma, slab, sums, meanwhile);
  }
}

// Groups are short and differ in size, so a tall pass skips the tokens that don't exist.
template <int SlabK, int PassRows, typename Mma, int Tokens, typename Meanwhile>
__device__ void multiply_tall(const Mma& mma, const typename Mma::Slab& slab, int rows, int tokens,
                              Sums<Tokens, decode::kWarpRows>& sums, const Meanwhile& meanwhile) {
  if (Tokens == 8 || tokens <= 8) {
    multiply_rows<SlabK, PassRows, 8>(mma, slab, rows, sums, meanwhile);
  } else {
    multiply_rows<SlabK, PassRows, Tokens>(mma, slab, rows, sums, meanwhile);
  }
}

template <typename X, typename W, int Tokens, bool Tall>
__global__ void __launch_bounds__(kDecodeThreads, 2)
    decode_kernel(const __grid_constant__ LinearParams params, const StripeScheduler scheduler,
                  const __grid_constant__ DecodeConfig config) {
  constexpr int kRows = decode::pass_rows(Tokens, Tall);
  constexpr int kKWarps = decode::k_warps(kRows);
  constexpr int kSlabK = slab_k(W::Element::kBits);
  constexpr int kStageK = kKWarps * kSlabK;
  constexpr bool kPreparesOutput = Tokens <= 16;  // more sums leave no registers for it
  using Mma = WarpMma<X, W, Tokens, decode::kWarpRows, kStageK>;
  using Loader = StageLoader<X, W, Mma, Tokens, kRows, kStageK, kDecodeThreads>;
  using Normed = std::conditional_t<fuses_norms(Tokens, X::kId),
                                    NormedX<typename X::Element, typename Mma::XLayout>, PlainX>;
  // Copies that all warps issue at once would hold up the loads of x behind them.
  constexpr bool kSpreadsCopies = kSlabK / Mma::kGroupK == Loader::kParts + 1;
  extern __shared__ __align__(128) uint8_t shared[];

  const Stage& layout = config.stage;
  const Fused& fused = config.fused;
  const RowView order = fuses(Tokens, X::kId) ? fused.order : RowView{};
  const uint32_t base = ptx::shared_address(shared);
  const Normed normed(fused, base);
  const Ring ring(base + normed.bytes(), layout.bytes, config.stages);
  Work work = scheduler.work(blockIdx.x >> config.split_log2);
  if constexpr (decode::takes_groups(kRows)) {
    if (params.grouped() && !place<Tokens>(params, fused, work)) return;
  }
  const auto pass_at = [&](int row) {
    return Work{work.batch, work.first_token, work.tokens, work.first_row + row,
                min(kRows, work.rows - row)};
  };
  Reducer<X, Tokens, kRows> reducer(ring.end, config.split_log2, config.shares_log2);
  const int first_k = reducer.rank() * config.steps * kStageK;
  const int end_k = first_k + config.steps * kStageK;
  prefetch_weights<W, kRows>(params.w, pass_at(0), order, first_k,
                             min(static_cast<int>(params.w.columns) - first_k, config.prefetch_k),
                             ring.end - layout.bytes);

  // The shuffle tells the compiler that a warp branches as one, which keeps the ring's addresses in
  // uniform registers.
  const uint32_t warp = __shfl_sync(~0U, threadIdx.x / 32, 0) % decode::kWarps;
  const int k_warp = warp % kKWarps;
  const int warp_row = warp / kKWarps * decode::kWarpRows;
  const int warp_end_k = static_cast<int>(params.k()) - k_warp * kSlabK;
  Mma mma(layout, 0, warp_row, k_warp * kSlabK);
  Loader loader(layout);
  int fetch_row = 0;
  loader.aim(params, layout, normed.staged(pass_at(0)), first_k, order);
  const auto turn_loader = [&] {
    if (loader.k() != end_k) return;
    fetch_row = min(fetch_row + kRows, work.rows);
    loader.aim(params, layout, normed.staged(pass_at(fetch_row)), first_k, order);
  };

  const auto aim_at = [&](const Work& pass) {
    mma.aim(params.w, layout, pass, order);
    if constexpr (kPreparesOutput) reducer.aim(params, fused, pass);
  };
  aim_at(pass_at(0));
  reducer.meet(work.tokens);
  normed.warm_l2();

  ptx::wait_for_predecessor();
  normed.fetch(params.x);
  // The next kernel prefetches as soon as it starts. Released much before our end, its weights
  // would be evicted again by ours.
  int steps_to_release = ceil_div(work.rows, kRows) * config.steps - config.lead;
  if (steps_to_release <= 0) ptx::release_successor();
  uint32_t free_stage = ring.first;
#pragma unroll 1
  for (int i = 1; i < config.stages; ++i, free_stage += layout.bytes) {
    loader.fetch(free_stage);
    pad_ring(config.stages);
    turn_loader();
  }
  normed.normalize(groups_in_ring(config.stages));

  for (int row = 0;;) {
    const Work pass = pass_at(row);
    if constexpr (kPreparesOutput) reducer.load_terms(params, fused, order, pass);
    Sums<Tokens, decode::kWarpRows> sums;
#pragma unroll 1
    for (int stage_k = first_k; stage_k < end_k; stage_k += kStageK) {
      const uint32_t stage = ring.after(free_stage);
      ptx::wait_for_copies<decode::kMaxStages - 2>();
      __syncthreads();  // this stage has arrived, and every warp has left the free one
      typename Mma::Slab slab = mma.load(stage, stage_k);
      normed.point(slab, stage_k);
      if constexpr (!kSpreadsCopies) loader.fetch(free_stage);
      const auto fetch = [&](int turn) {
        if (kSpreadsCopies && turn > 0) loader.fetch_part(free_stage, turn - 1);
      };
      if constexpr (Tall) {
        const int rows = stage_k < warp_end_k ? pass.rows - warp_row : 0;
        multiply_tall<kSlabK, kRows>(mma, slab, rows, work.tokens, sums, fetch);
      } else {
        multiply_rows<kSlabK, kRows, Tokens>(mma, slab, pass.rows - warp_row, sums, fetch);
      }
      free_stage = stage;
      pad_ring(config.stages);
      if (--steps_to_release == 0) ptx::release_successor();
      turn_loader();
    }

    if constexpr (!kPreparesOutput) {
      reducer.aim(params, fused, pass);
      reducer.load_terms(params, fused, order, pass);
    }
    constexpr int kPitch = Reducer<X, Tokens, kRows>::kPitch;
    __syncthreads();
    sums.store(free_stage + k_warp * pass.tokens * kPitch + warp_row * 4, kPitch, pass.tokens);
    __syncthreads();
    reducer.finish(params, fused, pass, free_stage, Mma::kFactor);
    row += kRows;
    if (row >= work.rows) break;
    aim_at(pass_at(row));
  }
}

// Adds a Fusion to the rest of `config`, and returns the kernel's bytes of shared memory.
inline int fuse(const LinearParams& params, const Problem& problem, const Plan& plan,
                const Fusion& fusion, DecodeConfig& config) {
  Fused& fused = config.fused = fused_of(params, problem, plan, fusion);
  if (!fusion.norm) return shared_bytes_of(problem, plan);
  const NormedLayout layout = normed_layout(problem, plan, *fusion.norm);
  config.stage = layout.stage;
  fused.weight_offset = layout.weight_offset;
  fused.partials_offset = layout.partials_offset;
  fused.ring_offset = layout.ring_offset;
  return layout.bytes;
}

template <typename X, typename W, int Tokens>
void launch_decode(const Queue& queue, const LinearParams& params, const Problem& problem,
                   const Plan& plan, const Fusion& fusion = {}) {
  DecodeConfig config{};
  config.stage = stage_of(problem, plan);
  config.stages = plan.stages;
  config.split_log2 = __builtin_ctz(plan.split);
  const int out_block = info(params.out.format).block;
  config.shares_log2 = __builtin_ctz(std::min(plan.split, plan.pass_rows() / out_block));
  config.steps =
      static_cast<int>(ceil_div<int64_t>(problem.k, int64_t{config.stage.k} * plan.split));
  config.prefetch_k = std::min(config.steps * config.stage.k,
                               plan.prefetch_kib * 1024 / plan.pass_rows() * 8 / W::Element::kBits);
  config.lead = plan.lead;
  const StripeScheduler scheduler(
      params, plan.tokens, std::max(decode::unit_rows(plan.pass_rows()), out_block), plan.stripes);
  const int shared_bytes = fuse(params, problem, plan, fusion, config);
  const Grid grid{scheduler.blocks() * plan.split, kDecodeThreads, shared_bytes, plan.overlap,
                  plan.split};
  if constexpr (has_tall_passes(Tokens, X::kId, W::kId)) {
    if (plan.tall)
      return launch<decode_kernel<X, W, Tokens, true>>(queue, grid, params, scheduler, config);
  }
  launch<decode_kernel<X, W, Tokens, false>>(queue, grid, params, scheduler, config);
}

}  // namespace mxmm::cuda
