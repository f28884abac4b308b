// Each file of this folder instantiates the Hopper kernels of one weight format, so they build in
// parallel.
#pragma once

#include <type_traits>
#include <utility>

#include "kernels/hopper/kernel.cuh"
#include "plan/hopper.h"

namespace mxmm::hopper {

// Launches the job's kernel if it is the one for these formats and kTileTokens[Index].
template <typename X, typename W, bool Transposed, size_t Index, bool Reordered>
bool try_tile(const cuda::Queue& queue, const Job& job) {
  constexpr int kTokens = kTileTokens[Index];
  constexpr Shape kShape = shape_of(X::kId, W::kId, Transposed, kTokens, Reordered);
  if constexpr (has_tile(X::kId, W::kId, Transposed, kTokens, Reordered) &&
                kShape.capacity() == kTokens) {
    if (job.shape.capacity() != kTokens || job.shape.reordered != Reordered) return false;
    constexpr bool kSwapped = kShape.swapped();
    using Left = std::conditional_t<kSwapped, W, X>;
    using Right = std::conditional_t<kSwapped, X, W>;
    launch_kernel<Config<Left, Right, Transposed, kTokens, Reordered>>(queue, job);
    return true;
  }
  return false;
}

template <typename X, typename W, bool Transposed, size_t... Index>
bool try_tiles(const cuda::Queue& queue, const Job& job, std::index_sequence<Index...>) {
  if constexpr (takes(X::kId, W::kId, Transposed, true)) {
    if (job.params.transposed != Transposed) return false;
    return ((try_tile<X, W, Transposed, Index, false>(queue, job) ||
             try_tile<X, W, Transposed, Index, true>(queue, job)) ||
            ...);
  }
  return false;
}

template <typename W>
bool launch_format(const cuda::Queue& queue, const Job& job) {
  constexpr auto kEach = std::make_index_sequence<kTileTokens.size()>();
  return visit(job.params.x.format, [&](auto x) {
    using X = decltype(x);
    // Sums are added faster under one scale for all rows, which earns the usual pairs own kernels.
    // The wide one for bf16 sums in another way than the narrow ones.
    if constexpr (std::is_same_v<W, Fp8Group>) {
      if (job.params.w.format == Fp8Block::kId && !job.params.transposed) {
        if constexpr (std::is_same_v<X, Fp8>) {
          if (try_tile<X, Fp8Block, false, kTileTokens.size() - 1, false>(queue, job)) return true;
        } else if constexpr (std::is_same_v<X, W> || std::is_same_v<X, Bf16>) {
          if (!job.invariant || !job.shape.is_wide()) {
            return try_tiles<X, Fp8Block, false>(queue, job, kEach);
          }
        }
      }
    }
    return try_tiles<X, W, false>(queue, job, kEach) || try_tiles<X, W, true>(queue, job, kEach);
  });
}

}  // namespace mxmm::hopper

#define MXMM_INSTANTIATE_HOPPER(W) \
  template bool mxmm::hopper::launch_format<mxmm::W>(const mxmm::cuda::Queue&, const Job&)
