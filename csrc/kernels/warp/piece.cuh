// A piece is a quarter of a slab's row, in contiguous bytes, with their block scales: what one
// thread decodes.
#pragma once

#include <cstdint>
#include <type_traits>

#include "formats/matrix.h"
#include "kernels/warp/unpack.cuh"
#include "plan/geometry.h"

namespace mxmm::cuda {

// Element is the 16-bit type to decode to.
template <typename W, typename Element>
struct Piece {
  using Code = typename W::Element;
  using Scale = typename W::Scale;
  static constexpr int kColumns = slab_k(Code::kBits) / 4;
  static constexpr int kWords = kColumns * Code::kBits / 32;
  using ScaleBits = Storage<Scale::kBits * ceil_div(kColumns, W::kBlock)>;

  // Otherwise the scale is left for the caller, who multiplies fp32 sums by it.
  static constexpr bool kScalesCodes = W::kHasScales && kHolds<Element, W>;
  static constexpr bool kScaleCarriesDeficit = std::is_same_v<Scale, E4M3>;
  // What sums of the decoded values must still be multiplied by.
  static constexpr float kFactor = 1 << kHeadroom<W>;
  // An e8m0 scale of at most 2 can make up the deficit too, which saves a multiply for each pair of
  // codes. That covers weights below 14, so nearly every model.
  static constexpr bool kHasShortcut = Code::kBits < 8 && kScalesCodes && !kScaleCarriesDeficit;
  static constexpr uint32_t kLargestSmallScale = E8M0::kNanCode - 1 - kDeficitOf<Code, BF16>;

  uint32_t words[kWords];
  uint32_t scales;

  __device__ void set(const uint4& v) {
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
  }
  __device__ void set(int index, const uint2& v) {
    words[2 * index] = v.x, words[2 * index + 1] = v.y;
  }

  // Columns 8 x index to 8 x index + 7; codes under 8 bits come in unpack_e2m1's order unless
  // InOrder. The compiler decodes a scale once for all the calls that share it.
  template <bool InOrder, bool SmallScale = false>
  __device__ void unpack(int index, uint32_t (&pairs)[4]) const {
    constexpr int kDeficit = kDeficitOf<Code, Element>;
    if constexpr (Code::kBits < 8) {
      if constexpr (Code::kBits == 4) {
        unpack_e2m1<Element>(words[index], pairs);
      } else {
        unpack_fp6<Code, Element>(words, index, pairs);
      }
      if constexpr (InOrder) from_e2m1_order(pairs);
      if constexpr (!kScaleCarriesDeficit && !SmallScale)
        scale(pairs, power_of_two_pair<Element>(kDeficit));
    } else {
      unpack_fp8<Code, Element>({words[2 * index], words[2 * index + 1]}, pairs);
    }
    if constexpr (kScaleCarriesDeficit) {
      const uint32_t both = e4m3_multipliers<W, Element>(scales);
      scale(pairs, broadcast_half<Element>(both, index / 2));
    } else if constexpr (SmallScale) {
      scale(pairs, broadcast_half<Element>((scales + kDeficit) << 7, 0));
    } else if constexpr (kScalesCodes) {
      scale(pairs, broadcast_half<Element>(__float_as_uint(unpack_e8m0(scales)), 1));
    }
  }

  // The same columns in order and with any scale in them. An fp32 scale costs one rounding.
  __device__ uint4 values(int index) const {
    if constexpr (W::kDense) {
      return {words[0], words[1], words[2], words[3]};
    } else {
      uint32_t pairs[4];
      if constexpr (W::kHasScales && !kScalesCodes) {
        static_assert(std::is_same_v<Scale, F32> && std::is_same_v<Element, BF16>);
        unpack_fp8<Code, F16>({words[2 * index], words[2 * index + 1]}, pairs);
        const float factor = __uint_as_float(scales);
#pragma unroll
        for (uint32_t& pair : pairs) {
          const float2 wide = __half22float2(as_pair<__half2>(pair));
          pair = as_bits(__floats2bfloat162_rn(wide.x * factor, wide.y * factor));
        }
      } else {
        unpack<true>(index, pairs);
      }
      return {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }

 private:
  __device__ static void scale(uint32_t (&pairs)[4], uint32_t factor) {
#pragma unroll
    for (uint32_t& pair : pairs) pair = multiply_pairs<Element>(pair, factor);
  }
};

}  // namespace mxmm::cuda
