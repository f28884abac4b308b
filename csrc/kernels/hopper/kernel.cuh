// The Hopper kernel: persistent blocks, one to an SM, each a tile of 128 weight rows by 32
// to 256 tokens at a time.
//
//   producer warps                    consumer warpgroups, 64 rows each
//   x        -> ring of x stages ---------------------------------\
//   codes    \                                                     wgmma -> boxes -> output
//   scales   -> ring of weight stages -> decode into registers ---/      \-> partial sums
//   tickets  -> which tile comes next, with its global scales and bias
//
// Weights are wgmma's register operand, so they are decoded once and never stored in 16 bits, and
// tokens are its width, so a tile can be as narrow as the batch.
#pragma once

#include <type_traits>

#include "kernels/hopper/gather.cuh"
#include "kernels/hopper/host.h"
#include "kernels/hopper/long_runs.cuh"
#include "kernels/hopper/main_loop.cuh"
#include "kernels/hopper/operands/across.cuh"
#include "kernels/hopper/operands/folding.cuh"
#include "kernels/hopper/operands/plain.cuh"
#include "kernels/hopper/operands/reordered.cuh"
#include "kernels/hopper/operands/widening.cuh"
#include "kernels/hopper/producers.cuh"
#include "kernels/hopper/store.cuh"
#include "kernels/launch.cuh"
#include "ptx/registers.cuh"

namespace mxmm::hopper {

template <typename C>
using FoldingOperand =
    std::conditional_t<C::W::Element::kBits == 4, LookupOperand<C>, RescalingOperand<C>>;

template <typename C>
using OperandOf = std::conditional_t<
    C::kTransposed, AcrossOperand<C>,
    std::conditional_t<
        C::kFolds, FoldingOperand<C>,
        std::conditional_t<
            C::Element::kBits == C::W::Element::kBits, PlainOperand<C>,
            std::conditional_t<C::kShape.reordered, ReorderedOperand<C>, WideningOperand<C>>>>>;

// A block starts with an even share of the SM's registers for each thread. Where the sums need
// more, the producers hand theirs over.
template <typename C>
struct Registers {
  // Some are kept free for the kernel that runs beside this one: that which sums, or that which
  // reorders x for the next product.
  static constexpr bool kBesideReordering =
      MXMM_HAS_REGISTER_CAP && C::kShape.reordered && C::kTokens < kWideTokens;
  static constexpr int kEven = C::kShape.leaves_registers() ? 128 : kBesideReordering ? 152 : 168;
  static constexpr bool kMove = C::kTokens > (C::kPromotes || C::kFolds ? 64 : 96);
  static constexpr int kProducer =
      C::kPromotes && !C::kRescales && C::kTokens == kWideTokens ? 24 : 40;
  static constexpr int kConsumer = (kEven + (kEven - kProducer) / kWarpgroups) / 8 * 8;
};

// Runs the narrowest of a wide kernel's main loops that holds these tokens. Groups may have few.
template <typename C, size_t Index = 0, typename Loop, typename Operand>
__device__ __forceinline__ void run_narrowest(Loop& loop, Operand& operand, int x_stages,
                                              int tokens, float (&sums)[kWideTokens / 2]) {
  constexpr int kWidth = std::get<Index>(kTileTokens);
  if constexpr (kWidth > kMostNarrowTokens
                    ? has_tile(C::X::kId, C::W::kId, C::kTransposed, kWidth, false)
                    : kWidth == kMostNarrowTokens) {
    if (kWidth == kWideTokens || tokens <= kWidth) {
      float own[kWidth / 2];
      loop.run(operand, x_stages, own);
      // After a mere copy, ptxas would look for one place that suits the wgmmas of every width.
      constexpr bool kEndsInWgmmas = !C::kFolds && !C::kPromotes;
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        sums[i] = kEndsInWgmmas ? own[i] + 0.0F : own[i];
        ptx::pin<kWidth>(sums[i]);
      }
#pragma unroll
      for (int i = kWidth / 2; i < kWideTokens / 2; ++i) sums[i] = 0;
      return;
    }
  }
  if constexpr (kWidth < kWideTokens)
    run_narrowest<C, Index + 1>(loop, operand, x_stages, tokens, sums);
}

template <typename C>
__device__ __forceinline__ void consume(const Arguments& args, uint32_t shared, Rings<C> rings) {
  using Operand = OperandOf<C>;
  Operand operand = [&] {
    if constexpr (C::kShape.table_bytes() > 0) {
      return Operand(shared + args.layout.table_offset);
    } else {
      return Operand();
    }
  }();
  std::conditional_t<C::kFolds, LongRuns<C, Operand>, MainLoop<C, Operand>> loop(args, rings);
  for (;; rings.tickets.advance()) {
    rings.tickets.wait_until_full();
    // This shows ptxas that all lanes agree, so that the main loop runs on uniform registers.
    const int x_stages = __reduce_max_sync(~0U, rings.ticket().x_stages);
    if (x_stages == 0) break;
    operand.aim(args, rings.ticket());
    float sums[C::kTokens / 2];
    if constexpr (C::kIsWide) {
      const int tokens = __reduce_max_sync(~0U, rings.ticket().work.tokens);
      run_narrowest<C>(loop, operand, x_stages, tokens, sums);
    } else {
      loop.run(operand, x_stages, sums);
    }
    rings.ticket_arrays().wait_until_full();
    const cuda::Work& work = rings.ticket().work;
    bool stores = work.rows > static_cast<int>(threadIdx.x) / ptx::kWarpgroupThreads * kGroupRows;
    if (args.schedule.deal().cluster > 1) {
      stores = gather<C>(args, rings.inbox, work, stores, sums);
    }
    if (stores) Store<C, Operand>::run(args, shared, rings.ticket(), sums);
    // Only after this form's election does ptxas keep the next loop's counters in uniform
    // registers.
    __syncwarp();
    ptx::arrive_for_warp<true>(rings.tickets.empty(), 0, true, false);
  }
  Store<C, Operand>::drain();
}

// Barriers must exist before they are used, in the other block of a pair too.
template <typename C>
__device__ void meet_at_start(const Arguments& args) {
  const Deal& deal = args.schedule.deal();
  ptx::meet_threads<kThreads>(kWarpgroups);
  if (deal.pair > 1 || (deal.cluster > 1 && arrives_early(args))) ptx::arrive_at_cluster();
  if (deal.pair > 1) ptx::wait_for_cluster();
}

template <typename C>
__device__ void produce(const Arguments& args, int role, const Rings<C>& rings) {
  if (role < 3 && threadIdx.x % 32 == 0) {
    ptx::prefetch_map(role == 0 ? args.x_map : role == 1 ? args.w_map : args.last_x_map);
  }
  // Finding the first tile takes as long as the consumers take to set up the barriers.
  const Schedule::Cursor cursor(args.schedule, args.params);
  meet_at_start<C>(args);
  if (role == 0) {
    produce_x<C>(args, cursor, rings.x);
  } else if (role == 1) {
    produce_codes<C>(args, cursor, rings.w);
  } else if (role == 2) {
    produce_tickets<C>(args, cursor, rings, OperandOf<C>::kFactor);
  } else if constexpr (C::W::kHasScales) {
    produce_scales<C>(args, cursor, rings.w);
  }
  if (args.schedule.deal().cluster > 1) finish_meeting(args);
}

template <typename C>
__global__ void MXMM_REGISTERS(Registers<C>::kEven, Registers<C>::kEven == 128 ? 512 : kThreads)
    hopper_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) uint8_t hopper_shared[];
  const uint32_t shared = ptx::shared_address(hopper_shared);
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  const Rings<C> rings(shared, args.layout);
  ptx::release_successor();
  if (warp < kConsumerWarps) {
    rings.init(args.layout, warp, args.schedule.deal().pair);
    if constexpr (C::kShape.table_bytes() > 0) {
      LookupOperand<C>::fill_table(shared + args.layout.table_offset);
    }
    __syncwarp();
    meet_at_start<C>(args);
    if constexpr (Registers<C>::kMove) ptx::grow_registers<Registers<C>::kConsumer>();
    consume<C>(args, shared, rings);
  } else {
    if constexpr (Registers<C>::kMove) ptx::shrink_registers<Registers<C>::kProducer>();
    produce<C>(args, warp - kConsumerWarps, rings);
  }
}

template <typename C>
void launch_kernel(const cuda::Queue& queue, const Job& job) {
  const Arguments args = make_arguments(job, C::kBoxRowBytes, C::kBoxRows);
  const Deal& deal = job.deal;
  cuda::launch<hopper_kernel<C>>(queue,
                                 {int64_t{deal.workers} * deal.pair, kThreads, job.layout.bytes,
                                  job.overlap, deal.pair * deal.cluster},
                                 args);
  if (deal.needs_summing()) {
    sum_partials(queue, args, job.shape, OperandOf<C>::kOrder, job.overlap);
  }
}

}  // namespace mxmm::hopper
