// Each file of this folder instantiates the kernels of one weight format, so they build in
// parallel.
#pragma once

#include <stdexcept>

#include "kernels/decode/decode.cuh"
#include "kernels/linear.h"
#include "kernels/tile/large_tile.cuh"
#include "kernels/tile/tile.cuh"

namespace mxmm::cuda {

template <typename X, typename W, int Tokens>
void launch_tile(const Queue& queue, const LinearParams& params, const Problem& problem,
                 const Plan& plan) {
  using Warps = WarpGrid<Tokens, tile::kRows, tile::warp_tokens(kInfo<W>, Tokens),
                         tile::warp_rows(kInfo<W>, Tokens)>;
  if constexpr (Tokens == tile::kLargeTokens) {
    launch_tiles<large_tile_kernel<X, W, Warps>, Warps>(queue, params, problem, plan);
  } else {
    launch_tiles<tile_kernel<X, W, Warps>, Warps>(queue, params, problem, plan,
                                                  stage_of(problem, plan), plan.stages);
  }
}

// Launches the plan's kernel if it is the one for these formats and Tokens.
template <typename X, typename W, int Tokens>
bool try_launch(const Queue& queue, const LinearParams& params, const Problem& problem,
                const Plan& plan, const Fusion& fusion) {
  if (plan.tokens != Tokens) return false;
  if constexpr (has_kernel(Kernel::kDecode, Tokens, X::kId, W::kId)) {
    launch_decode<X, W, Tokens>(queue, params, problem, plan, fusion);
  } else if constexpr (has_kernel(Kernel::kTile, Tokens, X::kId, W::kId)) {
    launch_tile<X, W, Tokens>(queue, params, problem, plan);
  } else {
    return false;
  }
  return true;
}

template <typename X, typename W, int... Tokens>
bool try_each(const Queue& queue, const LinearParams& params, const Problem& problem,
              const Plan& plan, const Fusion& fusion) {
  return (try_launch<X, W, Tokens>(queue, params, problem, plan, fusion) || ...);
}

template <typename W>
void launch_mma(const Queue& queue, const LinearParams& params, const Problem& problem,
                const Plan& plan, const Fusion& fusion) {
  const bool launched = visit(params.x.format, [&](auto x) {
    return try_each<decltype(x), W, 8, 16, 32, 64, 128, tile::kLargeTokens>(queue, params, problem,
                                                                            plan, fusion);
  });
  if (!launched) throw std::logic_error("mxmm: the plan names a kernel that wasn't built");
}

}  // namespace mxmm::cuda

#define MXMM_INSTANTIATE(W)                                                              \
  template void mxmm::cuda::launch_mma<mxmm::W>(const Queue&, const mxmm::LinearParams&, \
                                                const mxmm::Problem&, const mxmm::Plan&, \
                                                const mxmm::Fusion&)
