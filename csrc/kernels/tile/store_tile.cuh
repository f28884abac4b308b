// The launch and the end of the tile kernels. A warp passes its sums through its own piece of
// shared memory, so that each lane stores four neighbouring outputs.
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/launch.cuh"
#include "kernels/scheduler.cuh"
#include "kernels/warp/sums.cuh"
#include "plan/plan.h"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "ptx/shared.cuh"

namespace mxmm::cuda {

// The tile's warps lie side by side along its rows, then along its tokens.
template <int Tokens, int Rows, int WarpTokens, int WarpRows>
struct WarpGrid {
  static constexpr int kTokens = Tokens;
  static constexpr int kRows = Rows;
  static constexpr int kWarpTokens = WarpTokens;
  static constexpr int kWarpRows = WarpRows;
  static constexpr int kThreads = Tokens / WarpTokens * (Rows / WarpRows) * 32;
  using WarpSums = Sums<WarpTokens, WarpRows>;

  __device__ static int token() { return threadIdx.x / 32 / (Rows / WarpRows) * WarpTokens; }
  __device__ static int row() { return threadIdx.x / 32 % (Rows / WarpRows) * WarpRows; }
};

// Launches a block for each tile. The kernel takes the params, the scheduler and then `args`.
template <auto Kernel, typename Warps, typename... Args>
void launch_tiles(const Queue& queue, const LinearParams& params, const Problem& problem,
                  const Plan& plan, const Args&... args) {
  const TileScheduler scheduler(params, Warps::kTokens, Warps::kRows);
  const Grid grid{scheduler.blocks(), Warps::kThreads, shared_bytes_of(problem, plan),
                  plan.overlap};
  launch<Kernel>(queue, grid, params, scheduler, args...);
}

// `shared` is all the block's shared memory, which the pipeline no longer needs.
template <typename Warps>
__device__ void store_tile(const LinearParams& params, const Work& work,
                           const typename Warps::WarpSums& warp_sums, float factor,
                           uint32_t shared) {
  constexpr int kPitch = sums_pitch_bytes(Warps::kWarpRows);
  constexpr int kLanesPerToken = Warps::kWarpRows / 4;
  constexpr int kTokenStep = 32 / kLanesPerToken;
  const int lane = threadIdx.x % 32;
  const int token = Warps::token() + lane / kLanesPerToken;
  const int row = Warps::row() + lane % kLanesPerToken * 4;
  const int n = work.first_row + row;
  ptx::release_successor();
  OutputColumn columns[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (row + i < work.rows) columns[i] = OutputColumn(params, work.batch, n + i);
  }
  ptx::wait_for_copies<0>();
  __syncthreads();
  const uint32_t buffer = shared + threadIdx.x / 32 * Warps::kWarpTokens * kPitch;
  warp_sums.store(buffer, kPitch, INT32_MAX);
  __syncwarp();
  if (row >= work.rows) return;

  const auto for_each_token = [&](auto store) {
    uint32_t from = buffer + lane / kLanesPerToken * kPitch + lane % kLanesPerToken * 16;
    const int end = work.first_token + min(work.tokens, Warps::token() + Warps::kWarpTokens);
    for (int m = work.first_token + token; m < end; m += kTokenStep, from += kTokenStep * kPitch) {
      const auto sums = ptx::load_shared<float4>(from);
      const float token_scale = params.x.global(work.batch, m);
      float values[4] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i] = columns[i].finish(params, values[i] * factor, token_scale);
      store(m, values);
    }
  };
  const Format format = params.out.format;
  // The usual case gets a loop without choices, in which the compiler keeps a running address.
  if (format != Format::kFp32 && params.out.columns % 4 == 0 && params.is_plain()) {
    uint8_t* to = output_address(params.out, work.batch, work.first_token + token, n);
    for_each_token([&](int, const float (&v)[4]) {
      *reinterpret_cast<uint2*>(to) = {narrow_pair(format, v[0], v[1]),
                                       narrow_pair(format, v[2], v[3])};
      to += kTokenStep * params.out.codes.row_stride;
    });
  } else {
    for_each_token([&](int m, const float (&v)[4]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (row + i >= work.rows) break;
        store_output(format, output_address(params.out, work.batch, m, n + i),
                     with_c(params, work.batch, m, n + i, v[i]));
      }
    });
  }
}

}  // namespace mxmm::cuda
