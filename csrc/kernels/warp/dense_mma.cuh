// One warp's product of 16-bit weights and tokens, both read with ldmatrix; see mma.cuh.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/loader.cuh"
#include "kernels/warp/sums.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace mxmm::cuda {

// With Transposed the weights lie as StageK rows of the tile's outputs.
template <typename Element, int Tokens, int Rows, int StageK, bool Transposed = false>
class DenseMma {
  static constexpr int kRowBytes = 2 * StageK;
  static constexpr int kTokenPairs = ceil_div(Tokens, 16);

 public:
  static constexpr int kGroupK = 16;
  static constexpr float kFactor = 1;
  static constexpr bool kHasShortcut = false;
  using XLayout = Swizzle<kRowBytes, 16, 8>;
  // A step of three chunks and the fold also keep apart the threads that decode into such rows,
  // which write every second or fourth chunk of one or two of them.
  using CodeLayout = std::conditional_t<Transposed, Swizzle<2 * tile::kRows, 48, 8, true>, XLayout>;

  // Nothing is held in registers, so a slab may run on to the end of the stage.
  struct Slab {
    uint32_t x_stage;
    uint32_t w_stage;
  };

  struct Group {
    uint4 a[Rows / 16];
    uint4 b[kTokenPairs];  // two tiles of tokens each
  };

  __device__ DenseMma(const Stage& layout, int token, int row, int k) {
    const int lane = threadIdx.x % 32;
    x_ = XLayout::offset(token + (lane / 16 * 8 + lane % 8) % Tokens, 2 * k + lane / 8 % 2 * 16);
    w_ = Transposed ? CodeLayout::offset(k + lane / 16 * 8 + lane % 8, 2 * row + lane / 8 % 2 * 16)
                    : CodeLayout::offset(row + lane % 16, 2 * k + lane / 16 * 16);
    w_ += layout.codes_offset;
  }

  __device__ void aim(const Matrix& /*w*/, const Stage& /*layout*/, const Work& /*work*/,
                      RowView /*order*/ = {}) {}

  __device__ Slab load(uint32_t stage, int /*stage_k*/) const { return {stage, stage}; }

  template <bool Shortcut = false>
  __device__ Group unpack(const Slab& slab, int index) const {
    Group group;
#pragma unroll
    for (int i = 0; i < Rows / 16; ++i) {
      const int along = Transposed ? i : index;
      const int down = Transposed ? index : i;
      group.a[i] = ptx::ldmatrix<Transposed>(slab.w_stage + (w_ ^ along * 32) +
                                             down * 16 * CodeLayout::kRowBytes);
    }
#pragma unroll
    for (int i = 0; i < kTokenPairs; ++i) {
      group.b[i] = ptx::ldmatrix(slab.x_stage + (x_ ^ index * 32) + i * 16 * kRowBytes);
    }
    return group;
  }

  template <int RowTiles = Rows / 16, int LiveTokens = Tokens>
  __device__ static void multiply(const Group& group, Sums<Tokens, Rows>& sums) {
#pragma unroll
    for (int r = 0; r < RowTiles; ++r) {
#pragma unroll
      for (int j = 0; j < LiveTokens / 8; ++j) {
        const uint4& b = group.b[j / 2];
        ptx::mma<Element>(sums.tiles[j][r], group.a[r], j % 2 ? b.z : b.x, j % 2 ? b.w : b.y);
      }
    }
  }

 private:
  uint32_t x_, w_;  // this lane's offsets within a stage
};

}  // namespace mxmm::cuda
