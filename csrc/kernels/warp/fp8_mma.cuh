// One warp's product of FP8 weights and tokens on FP8 tensor cores; see mma.cuh. A stage is one run
// of 128 columns. The tensor cores sum each run from zero, since they keep too few bits for more,
// and it is added to the fp32 sums times its row's and its token's scale.
#pragma once

#include <cstdint>

#include "kernels/loader.cuh"
#include "kernels/warp/sums.cuh"
#include "kernels/warp/unpack.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace mxmm::cuda {

// At the stage's scales_offset lies one fp32 scale for each of the tile's rows, then each token.
template <typename XCode, typename WCode, int Tokens, int Rows>
class Fp8Mma {
  static constexpr int kRowBytes = fp8_tile::kStageK;
  static constexpr int kSteps = kRowBytes / 32;  // instructions to a run

 public:
  static constexpr int kGroupK = fp8_tile::kStageK;
  static constexpr float kFactor = 1;
  using XLayout = Swizzle<kRowBytes, 16, 8>;
  using CodeLayout = XLayout;
  using Slab = uint32_t;  // the stage

  struct Group {
    uint32_t x_at[kSteps / 2];
    uint32_t token_scales_at;
    uint4 a[Rows / 16][kSteps];
    float row_scales[Rows / 8];
  };

  __device__ Fp8Mma(const Stage& layout, int token, int row, int /*k*/) {
    const int lane = threadIdx.x % 32;
    x_ = XLayout::offset(token + lane % 8, lane / 8 * 16);
    w_ = layout.codes_offset + CodeLayout::offset(row + lane % 16, lane / 16 * 16);
    row_scales_ = layout.scales_offset + (row + lane / 4) * 4;
    token_scales_ = layout.scales_offset + (tile::kRows + token + lane % 4 * 2) * 4;
  }

  __device__ void aim(const Matrix& /*w*/, const Stage& /*layout*/, const Work& /*work*/) {}

  __device__ Slab load(uint32_t stage, int /*stage_k*/) const { return stage; }

  template <bool Shortcut = false>
  __device__ Group unpack(Slab stage, int /*index*/) const {
    Group group;
    group.token_scales_at = stage + token_scales_;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      group.x_at[step / 2] = stage + (x_ ^ step / 2 * 64);
#pragma unroll
      for (int r = 0; r < Rows / 16; ++r)
        group.a[r][step] = ptx::ldmatrix(stage + (w_ ^ step * 32) + r * 16 * kRowBytes);
    }
#pragma unroll
    for (int i = 0; i < Rows / 8; ++i)
      group.row_scales[i] =
          __uint_as_float(ptx::load_shared<uint32_t>(stage + row_scales_ + i * 32));
    return group;
  }

  template <int RowTiles, int LiveTokens>
  __device__ static void multiply(const Group& group, Sums<Tokens, Rows>& sums) {
#pragma unroll
    for (int j = 0; j < LiveTokens / 8; ++j) {
      uint4 b[kSteps / 2];
#pragma unroll
      for (int i = 0; i < kSteps / 2; ++i) b[i] = ptx::ldmatrix(group.x_at[i] + j * 8 * kRowBytes);
      const auto token_scales = ptx::load_shared<float2>(group.token_scales_at + j * 32);
#pragma unroll
      for (int r = 0; r < RowTiles; ++r) {
        float run[4] = {};
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const uint4& codes = b[step / 2];
          add(run, group.a[r][step], step % 2 ? codes.z : codes.x, step % 2 ? codes.w : codes.y);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& sum = sums.tiles[j][r][i];
          sum = fmaf(run[i] * group.row_scales[2 * r + i / 2],
                     i % 2 ? token_scales.y : token_scales.x, sum);
        }
      }
    }
  }

 private:
  // Where the compiler lacks the instruction, each half of the words is widened to fp16.
  __device__ static void add(float (&run)[4], const uint4& a, uint32_t b0, uint32_t b1) {
    if constexpr (ptx::kHasFp8Mma) {
      ptx::mma_fp8<WCode, XCode>(run, a, b0, b1);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto wide = [&](uint32_t codes) { return unpack_fp8<WCode, F16>(codes, half); };
        ptx::mma<F16>(run, {wide(a.x), wide(a.y), wide(a.z), wide(a.w)},
                      unpack_fp8<XCode, F16>(b0, half), unpack_fp8<XCode, F16>(b1, half));
      }
    }
  }

  uint32_t x_, w_, row_scales_, token_scales_;  // this lane's offsets within a stage
};

}  // namespace mxmm::cuda
