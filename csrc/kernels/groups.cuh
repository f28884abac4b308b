// Groups of tokens whose ends are known only on the device; see LinearParams::offsets. The grid has
// blocks for the most token tiles that any offsets could give, and each finds out which it has:
//
//   tokens:  | group 0        | group 2 | group 3    | past the last end |
//   tiles:   | 0      | 1     | 2       | 3      | 4 | 5      | 6        |    7, 8, ...: no work
#pragma once

#include <cstdint>

#include "kernels/epilogue.cuh"
#include "kernels/scheduler.cuh"
#include "ptx/grid.cuh"

namespace mxmm::cuda {

// Not yet raised to the earlier ones. The rows past all groups count as one more.
__device__ __forceinline__ int group_end(const LinearParams& params, int group) {
  const auto tokens = static_cast<int>(params.x.rows);
  if (group >= params.w.batches) return tokens;
  const View& ends = params.offsets;
  return min(*reinterpret_cast<const int*>(ends.data + group * ends.column_stride), tokens);
}

// The lanes of a warp write zeros for `columns` of a token.
__device__ __forceinline__ void zero_outputs(const Matrix& out, int token, int first_column,
                                             int columns) {
  auto* to = reinterpret_cast<uint16_t*>(output_address(out, 0, token, first_column));
  const uint32_t halves = columns * static_cast<uint32_t>(out.codes.column_stride / 2);
#pragma unroll 1
  for (uint32_t i = threadIdx.x % 32; i < halves; i += 32) to[i] = 0;
}

// What the lanes before this one make under `join`, beginning with `carry`, which becomes all.
template <typename Join>
__device__ int scan_lanes(int value, int& carry, const Join& join) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_up_sync(~0U, value, distance);
    if (lane >= distance) value = join(value, other);
  }
  const int before = __shfl_up_sync(~0U, value, 1);
  const int result = lane > 0 ? join(carry, before) : carry;
  carry = join(carry, __shfl_sync(~0U, value, 31));
  return result;
}

// Takes `work` from a scheduler, whose batch is the number of a token tile, and gives it that
// tile's group and tokens. Returns false if there is nothing to multiply. The whole block calls.
template <int Tokens>
__device__ bool place_in_group(const LinearParams& params, Work& work) {
  constexpr int kEach = 4;
  const int tile = work.batch;
  int end = 0;
  int tiles = 0;
  int group = 0;
  int first_token = 0;
  int tokens = 0;
  ptx::wait_for_predecessor();
#pragma unroll 1
  for (int first = 0; first <= params.w.batches && tiles <= tile; first += 32 * kEach) {
    const int own = first + threadIdx.x % 32 * kEach;
    int ends[kEach + 1] = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) ends[i + 1] = max(ends[i], group_end(params, own + i));
    ends[0] = scan_lanes(ends[kEach], end, [](int a, int b) { return max(a, b); });
    int before[kEach + 1] = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      ends[i + 1] = max(ends[i + 1], ends[0]);
      before[i + 1] = before[i] + ceil_div<uint32_t>(ends[i + 1] - ends[i], Tokens);
    }
    const int own_tile =
        tile - scan_lanes(before[kEach], tiles, [](int a, int b) { return a + b; });
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (own_tile < before[i] || own_tile >= before[i + 1]) continue;
      group = own + i;
      first_token = ends[i] + (own_tile - before[i]) * Tokens;
      tokens = min(ends[i + 1] - first_token, Tokens);
    }
  }
  // One lane at most has found it.
  work.batch = __reduce_max_sync(~0U, group);
  work.first_token = __reduce_max_sync(~0U, first_token);
  work.tokens = __reduce_max_sync(~0U, tokens);
  if (work.batch < params.w.batches) return work.tokens > 0;
#pragma unroll 1
  for (int i = threadIdx.x / 32; i < work.tokens; i += blockDim.x / 32) {
    zero_outputs(params.out, work.first_token + i, work.first_row, work.rows);
  }
  return false;
}

}  // namespace mxmm::cuda
