#pragma once

#include <cstdint>

#include "ptx/shared.cuh"

namespace mxmm::cuda {

// A warp's fp32 sums of Tokens x Rows outputs. Weights are mma's 16-row operand and tokens its 8
// columns, so that a single token wastes the least.
template <int Tokens, int Rows>
struct Sums {
  float tiles[Tokens / 8][Rows / 16][4] = {};

  // Writes those of the first `live_tokens` tokens to shared memory as [token][row].
  __device__ void store(uint32_t to, int pitch_bytes, int live_tokens) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < Tokens / 4; ++j) {
      const int token = j / 2 * 8 + lane % 4 * 2 + j % 2;
      if (token >= live_tokens) continue;
#pragma unroll
      for (int i = 0; i < Rows / 8; ++i) {
        ptx::store_shared(to + token * pitch_bytes + (8 * i + lane / 4) * 4,
                          tiles[j / 2][i / 2][i % 2 * 2 + j % 2]);
      }
    }
  }
};

}  // namespace mxmm::cuda
