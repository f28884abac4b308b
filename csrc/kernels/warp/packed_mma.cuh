// One warp's product of packed weights and tokens; see mma.cuh.
//
// The warp multiplies a slab in groups of 32 columns. A sum doesn't
// depend on the order of K, so packed codes need no shuffling: lane 4g + t takes a contiguous
// Piece of row g, and the same columns of token g. Each block scale is then decoded by one lane
// only.
//
//   4 or 6 bits:  | t = 0: groups 0 1 2 3 | t = 1: groups 0 1 2 3 | ...     8 columns a group
//   interleaved:  | group 0: t = 0 1 2 3  | group 1: t = 0 1 2 3  | ...
//
// The interleaved form makes a group one MX block, for scales that must multiply its sum.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/loader.cuh"
#include "kernels/warp/piece.cuh"
#include "kernels/warp/sums.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace mxmm::cuda {

template <typename X, typename W, int Tokens, int Rows, int StageK>
class PackedMma {
  using Code = typename W::Element;
  // FP8 activations widen to fp16, which every card from sm_80 on sums in full fp32.
  using Element = std::conditional_t<X::kDense, typename X::Element, F16>;
  static constexpr int kRowTiles = Rows / 16;
  static constexpr int kOctets = Rows / 8;  // a lane holds one row in every 8
  static constexpr int kXBits = X::Element::kBits;
  static constexpr int kXRowBytes = StageK * kXBits / 8;
  static constexpr int kCodeRowBytes = StageK * Code::kBits / 8;

  using LanePiece = Piece<W, Element>;
  // A scale that Element can't hold multiplies each group's fp32 sum instead of the codes.
  static constexpr bool kScalesSums = W::kHasScales && !LanePiece::kScalesCodes;
  static constexpr bool kInterleaved = kScalesSums && W::kBlock < slab_k(Code::kBits);
  // Narrow codes unpack out of order; whichever operand is smaller is reordered to match the other.
  static constexpr bool kReordersX = Code::kBits < 8 && Tokens < Rows;
  static constexpr int kGroups = slab_k(Code::kBits) / 32;

  template <int RowBytes>
  using For64BytesARow = Swizzle<RowBytes, 64, 2>;

 public:
  static constexpr int kGroupK = 32;
  static constexpr float kFactor = LanePiece::kFactor;
  static constexpr bool kHasShortcut = LanePiece::kHasShortcut;
  using CodeLayout = std::conditional_t<
      Code::kBits == 6, Padded<kCodeRowBytes, code_pitch(6, StageK)>,
      std::conditional_t<kInterleaved, Swizzle<kCodeRowBytes, 4 * Code::kBits, 32 / Code::kBits>,
                         For64BytesARow<kCodeRowBytes>>>;
  using XLayout = std::conditional_t<kInterleaved || !X::kDense, For64BytesARow<kXRowBytes>,
                                     Swizzle<kXRowBytes, kGroups * 8, 2, kGroups == 4>>;

  // A lane's part of a slab, still packed.
  struct Slab {
    uint32_t x_stage;
    uint32_t scales_at;
    LanePiece pieces[kOctets];
  };

  struct Group {
    uint32_t x_at;
    uint4 a[kRowTiles][2];
    float scale[kOctets];  // with kScalesSums
  };

  __device__ PackedMma(const Stage& layout, int token, int row, int k) : row_(row) {
    const int lane = threadIdx.x % 32;
    const int g = lane / 4;
    const int t = lane % 4;
    const int lane_k = k + t * (kInterleaved ? 8 : 8 * kGroups);
    x_ = ptx::keep(XLayout::offset(token + g, lane_k * kXBits / 8));
    codes_ = kInterleaved && Code::kBits == 4
                 ? CodeLayout::offset(row + lane % 8, k / 2 + lane / 8 * 16)  // for ldmatrix
                 : CodeLayout::offset(row + g, lane_k * Code::kBits / 8);
    codes_ += layout.codes_offset;
    scales_ = layout.scales_offset + ScaleRows<W>::byte_of(lane_k);
  }

  __device__ void aim(const Matrix& w, const Stage& layout, const Work& work, RowView order = {}) {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      using Source = ScaleRows<W>;
      const int row = row_ + threadIdx.x % 32 / 4 + 8 * i;
      scale_rows_[i] =
          scales_ + Source::holder(w, work.first_row, row, order) * layout.scale_pitch +
          Source::misalignment(Source::start(w, work.batch, order.stored(work.first_row + row)));
    }
  }

  // Reads from the stage that begins at column `stage_k`.
  __device__ Slab load(uint32_t stage, int stage_k) const {
    Slab slab;
    slab.x_stage = stage;
    slab.scales_at = stage + ScaleRows<W>::byte_of(stage_k) % kChunkBytes;
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      load_codes(stage + 8 * i * CodeLayout::kPitch, slab.pieces[i]);
      if constexpr (W::kHasScales && !kInterleaved) {
        slab.pieces[i].scales =
            ptx::load_shared<typename LanePiece::ScaleBits>(slab.scales_at + scale_rows_[i]);
      }
    }
    return slab;
  }

  // Whether the whole warp can take Piece's shortcut. Past `rows` the stage holds leftovers.
  __device__ static bool has_small_scales(const Slab& slab, int rows) {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      if (i < kOctets / 2 || rows > Rows / 2) largest = max(largest, slab.pieces[i].scales);
    }
    return __all_sync(~0U, largest <= LanePiece::kLargestSmallScale);
  }

  template <bool SmallScales = false>
  __device__ Group unpack(const Slab& slab, int index) const {
    Group group{};
    group.x_at = slab.x_stage + (x_ ^ index * (kInterleaved ? 64 : kXBits));
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      uint32_t top[4];
      uint32_t bottom[4];
      slab.pieces[2 * r].template unpack<!kReordersX, SmallScales>(index, top);
      slab.pieces[2 * r + 1].template unpack<!kReordersX, SmallScales>(index, bottom);
      group.a[r][0] = {top[0], bottom[0], top[1], bottom[1]};
      group.a[r][1] = {top[2], bottom[2], top[3], bottom[3]};
    }
#pragma unroll
    for (int i = 0; i < kOctets && kScalesSums; ++i) {
      group.scale[i] =
          kInterleaved
              ? unpack_e8m0(ptx::load_shared<uint8_t>(slab.scales_at + scale_rows_[i] + index))
              : __uint_as_float(slab.pieces[i].scales);
    }
    return group;
  }

  template <int RowTiles, int LiveTokens>
  __device__ static void multiply(const Group& group, Sums<Tokens, Rows>& sums) {
#pragma unroll
    for (int j = 0; j < LiveTokens / 8; ++j) {
      uint32_t b[4];
      load_tokens(group.x_at, j, b);
#pragma unroll
      for (int r = 0; r < RowTiles; ++r) {
        const auto add_to = [&](float (&into)[4]) {
          ptx::mma<Element>(into, group.a[r][0], b[0], b[1]);
          ptx::mma<Element>(into, group.a[r][1], b[2], b[3]);
        };
        if constexpr (kScalesSums) {
          float part[4] = {};
          add_to(part);
#pragma unroll
          for (int i = 0; i < 4; ++i) sums.tiles[j][r][i] += part[i] * group.scale[2 * r + i / 2];
        } else {
          add_to(sums.tiles[j][r]);
        }
      }
    }
  }

 private:
  __device__ void load_codes(uint32_t row, LanePiece& piece) const {
    const uint32_t at = row + codes_;
    if constexpr (Code::kBits == 6 && kInterleaved) {
      // Six bytes of each group's 24.
      const auto half = [&](int i) {
        return ptx::load_shared<uint16_t>(at + i / 3 * 24 + i % 3 * 2);
      };
#pragma unroll
      for (int i = 0; i < 6; ++i) piece.words[i] = half(2 * i) + (half(2 * i + 1) << 16);
    } else if constexpr (Code::kBits == 6) {
#pragma unroll
      for (int i = 0; i < 3; ++i) piece.set(i, ptx::load_shared<uint2>(at + 8 * i));
    } else if constexpr (Code::kBits == 8 && kInterleaved) {
      piece.set(0, ptx::load_shared<uint2>(at));
      piece.set(1, ptx::load_shared<uint2>(row + (codes_ ^ 32)));
    } else {
      piece.set(kInterleaved ? ptx::ldmatrix(at) : ptx::load_shared<uint4>(at));
    }
  }

  __device__ static void load_tokens(uint32_t at, int tile, uint32_t (&b)[4]) {
    at += tile * 8 * kXRowBytes;
    if constexpr (X::kDense) {
      const auto v = ptx::load_shared<uint4>(at);
      b[0] = v.x, b[1] = v.y, b[2] = v.z, b[3] = v.w;
    } else {
      unpack_fp8<typename X::Element, Element>(ptx::load_shared<uint2>(at), b);
    }
    if constexpr (kReordersX) to_e2m1_order(b);
  }

  uint32_t x_, codes_, scales_;  // this lane's offsets within a stage
  uint32_t scale_rows_[kOctets];
  int row_;
};

}  // namespace mxmm::cuda
