// The operand for transposed weights, whose blocks lie across the sum; see operand.cuh.
//
// A transposing ldmatrix of eight stored rows gives lane 4g + t the 16-bit column g of rows 2t and
// 2t + 1: the pairs along K that wgmma wants, with no shuffling. The two halves of such a pair have
// different scales, which are decoded by one lane in four and passed round. 6-bit codes straddle
// those columns, so a lane gathers its own byte by byte.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/hopper/operands/operand.cuh"

namespace mxmm::hopper {

template <typename C>
class AcrossOperand {
  using W = typename C::W;
  using Code = typename W::Element;
  using Scale = typename W::Scale;
  using Element = typename C::Element;

 public:
  static constexpr RowOrder kOrder = W::kDense         ? RowOrder::kPlain
                                     : Code::kBits > 4 ? RowOrder::kByteCodes
                                                       : RowOrder::kNibbleCodes;
  static constexpr float kFactor = 1 << cuda::kHeadroom<W>;

  __device__ void aim(const Arguments& args, const Ticket<C>& ticket) {
    const int warp = threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    if constexpr (W::kDense) {
      codes_ = warp / 4 * C::kCodeBytes / C::kBoxes +
               swizzled(lane / 16 * 8 + lane % 8, warp % 4 * 32 + lane / 8 % 2 * 16);
    } else if constexpr (Code::kBits == 8) {
      codes_ = swizzled(lane, warp * 16);
    } else if constexpr (Code::kBits == 6) {
      codes_ = lane % 4 * 2 * C::kBoxRowBytes + output_row(kOrder, threadIdx.x, 0) * 6 / 8;
    } else {
      codes_ = lane * 64 + (warp / 2 ^ lane / 2 % 4) * 16;  // the 64-byte swizzle
    }
    pitch_ = args.layout.scale_pitch;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      scales_[i] = scale_row_offset(args, ticket, lane % 16 * 2 + i) +
                   output_row(kOrder, threadIdx.x, 0) / W::kBlock * Scale::kBits / 8;
    }
  }

  __device__ void decode(uint32_t stage, int index, Fragments& to) const {
    if constexpr (W::kDense) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const uint4 v = ptx::ldmatrix<true>(stage + codes_ + step * 16 * C::kBoxRowBytes);
        to.a[step][0] = v.x, to.a[step][1] = v.y, to.a[step][2] = v.z, to.a[step][3] = v.w;
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = index * C::kChunkK + half * 32;
        const uint4 v = load_32_rows(stage + codes_ + row * C::kBoxRowBytes);
        const uint32_t words[4] = {v.x, v.y, v.z, v.w};
        const uint32_t own = own_scales(stage + row * pitch_);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t scales =
              W::kHasScales ? __shfl_sync(~0U, own, 4 * i + threadIdx.x % 4, 16) : 0;
#pragma unroll
          for (int r = 0; r < 2; ++r) {
            const uint32_t pair = unpack(words[i], r);
            to.a[2 * half + i / 2][i % 2 * 2 + r] =
                W::kHasScales ? cuda::multiply_pairs<Element>(pair, scales) : pair;
          }
        }
      }
    }
  }

 private:
  __device__ static uint4 load_32_rows(uint32_t at) {
    if constexpr (Code::kBits != 6) return ptx::ldmatrix<true>(at);
    // Half of the lanes read their second row first, which keeps all four in different banks.
    const uint32_t flip = threadIdx.x / 2 % 2;
    const auto word = [&](int first_row) {
      const auto half = [&](uint32_t row) {
        const uint32_t from = at + (first_row + row) * C::kBoxRowBytes;
        return ptx::load_shared<uint8_t>(from) + (ptx::load_shared<uint8_t>(from + 1) << 8);
      };
      return ptx::prmt(half(flip), half(1 - flip), flip ? 0x1054 : 0x5410) >> (threadIdx.x & 4);
    };
    return {word(0), word(8), word(16), word(24)};
  }

  // Each half of the warp lies within one block, and decodes its scales for 32 stored rows.
  __device__ uint32_t own_scales(uint32_t rows) const {
    if constexpr (std::is_same_v<Scale, F32>) {
      return cuda::as_bits(__floats2bfloat162_rn(ptx::load_shared<float>(rows + scales_[0]),
                                                 ptx::load_shared<float>(rows + scales_[1])));
    } else if constexpr (W::kHasScales) {
      const uint32_t first = ptx::load_shared<uint8_t>(rows + scales_[0]);
      const uint32_t second = ptx::load_shared<uint8_t>(rows + scales_[1]);
      if constexpr (std::is_same_v<Scale, E4M3>) {
        return cuda::e4m3_multipliers<W, Element>(first + (second << 8));
      } else {
        return cuda::unpack_e8m0_pair(first + (second << 16));
      }
    } else {
      return 0;
    }
  }

  __device__ static uint32_t unpack(uint32_t word, int r) {
    if constexpr (Code::kBits == 8) {
      return cuda::unpack_fp8<Code, Element>(ptx::prmt(word, 0, 0x3120), r);
    } else {
      uint32_t pairs[4];
      if constexpr (Code::kBits == 6) {
        pairs[0] = cuda::place_fp6<Code, Element, 0>(word);
        pairs[1] = cuda::place_fp6<Code, Element, 6>(word);
      } else {
        cuda::unpack_e2m1<Element>(word >> threadIdx.x / 32 % 2 * 8, pairs);
      }
      if constexpr (std::is_same_v<Scale, E4M3>) return pairs[r];
      return cuda::multiply_pairs<Element>(
          pairs[r], cuda::power_of_two_pair<Element>(cuda::kDeficitOf<Code, Element>));
    }
  }

  uint32_t codes_, pitch_, scales_[2];
};

}  // namespace mxmm::hopper
