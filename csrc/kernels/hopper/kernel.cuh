// The Hopper kernel: persistent blocks, one to an SM, each a tile of 128 or 256 weight rows by 32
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

#include "kernels/hopper/across.cuh"
#include "kernels/hopper/along.cuh"
#include "kernels/hopper/gather.cuh"
#include "kernels/hopper/host.h"
#include "kernels/hopper/main_loop.cuh"
#include "kernels/hopper/producers.cuh"
#include "kernels/hopper/store.cuh"
#include "kernels/launch.cuh"

namespace mxmm::hopper {

template <typename C>
using OperandOf = std::conditional_t<
    C::kTransposed, AcrossOperand<C>,
    std::conditional_t<C::Element::kBits == C::W::Element::kBits, PlainOperand<C>,
                       std::conditional_t<C::kFolds, FoldingOperand<C>, WideningOperand<C>>>>;

// A block starts with an even share of the SM's registers for each thread. Where the sums need
// more, the producers hand theirs over.
template <typename C>
struct Registers {
  static constexpr int kEven = 65536 / C::kThreads / 8 * 8;
  static constexpr bool kMove =
      C::kTokens / 2 + (C::kPromotes ? 128 : 80) > kEven && !C::kShape.leaves_registers();
  static constexpr int kProducer = C::kWarpgroups > 2                  ? 32
                                   : C::kPromotes && C::kTokens == 256 ? 24
                                                                       : 40;
  static constexpr int kBoundThreads = C::kShape.leaves_registers() ? 512 : C::kThreads;
  static constexpr int kConsumer = (kEven + (kEven - kProducer) / C::kWarpgroups) / 8 * 8;
};

template <typename C>
__device__ void consume(const Arguments& args, uint32_t shared, Rings<C> rings) {
  using Operand = OperandOf<C>;
  Operand operand = [&] {
    if constexpr (C::kFolds) {
      return Operand(shared + args.layout.table_offset);
    } else {
      return Operand();
    }
  }();
  warm_up(args.params, shared + args.layout.out_offset);
  if (threadIdx.x == 0 && args.has_out_map) ptx::prefetch_map(args.out_map);
  // One warpgroup's scratch words lie in another's boxes.
  ptx::meet_threads<C::kConsumers>(C::kWarpgroups);
  MainLoop<C, Operand> loop(rings, args.schedule.deal().pair);
  for (;; rings.tickets.advance()) {
    rings.tickets.wait_until_full();
    // The shuffle shows the compiler that the count is the same in all lanes.
    const int x_stages = __shfl_sync(~0U, rings.ticket().x_stages, 0);
    if (x_stages == 0) break;
    operand.aim(args, rings.ticket());
    float sums[C::kTokens / 2];
    loop.run(operand, x_stages, sums);
    rings.ticket_arrays().wait_until_full();
    const cuda::Work& work = rings.ticket().work;
    bool stores = work.rows > static_cast<int>(threadIdx.x) / ptx::kWarpgroupThreads * kGroupRows;
    if constexpr (C::kCanGather) {
      if (stores && args.schedule.deal().cluster > 1) {
        stores = gather<C>(args, rings.inbox, work.tokens, sums);
      }
    }
    if (stores) Store<C, Operand>::run(args, shared, rings.ticket(), sums);
    __syncwarp();  // lets ptxas keep the next main loop's counters in uniform registers
    ptx::arrive_as_warp(rings.tickets.empty());
  }
  Store<C, Operand>::drain();
}

template <typename C>
__global__ void __launch_bounds__(Registers<C>::kBoundThreads, 1)
    hopper_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) uint8_t hopper_shared[];
  const auto shared = static_cast<uint32_t>(__cvta_generic_to_shared(hopper_shared));
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  if (threadIdx.x == C::kConsumers) ptx::prefetch_map(args.x_map);
  if (threadIdx.x == C::kConsumers + 32) ptx::prefetch_map(args.w_map);
  const int pair = args.schedule.deal().pair;
  constexpr int kWarps = C::kConsumers / 32;
  const Rings<C> rings(shared, args.layout);
  rings.init(warp, pair);
  if constexpr (C::kFolds) FoldingOperand<C>::fill_table(shared + args.layout.table_offset);
  ptx::release_successor();
  __syncthreads();
  // Other blocks' barriers must exist before they are used. Only a pair's producers use them.
  const bool in_cluster = pair * args.schedule.deal().cluster > 1;
  if (in_cluster) ptx::arrive_at_cluster();
  if (in_cluster && (pair > 1 || warp < kWarps)) ptx::wait_for_cluster();

  if (warp < kWarps) {
    if constexpr (Registers<C>::kMove) ptx::grow_registers<Registers<C>::kConsumer>();
    consume<C>(args, shared, rings);
  } else {
    if constexpr (Registers<C>::kMove) ptx::shrink_registers<Registers<C>::kProducer>();
    if (warp == kWarps) {
      produce_x<C>(args, rings.x);
    } else if (warp == kWarps + 1) {
      produce_codes<C>(args, rings.w);
    } else if (warp == kWarps + 2) {
      produce_tickets<C>(args, rings, OperandOf<C>::kFactor);
    } else if constexpr (C::W::kHasScales) {
      produce_scales<C>(args, rings.w);
    }
  }
}

template <typename C>
void launch_kernel(const cuda::Queue& queue, const Job& job) {
  const Arguments args = make_arguments(job, C::kShape, C::kBoxRowBytes, C::kBoxRows);
  const Deal& deal = job.deal;
  cuda::launch<hopper_kernel<C>>(queue,
                                 {int64_t{deal.workers} * deal.pair, C::kThreads, job.layout.bytes,
                                  job.overlap, deal.pair * deal.cluster},
                                 args);
  if (deal.needs_summing()) {
    sum_partials(queue, args, C::kShape, OperandOf<C>::kOrder, job.overlap);
  }
}

}  // namespace mxmm::hopper
