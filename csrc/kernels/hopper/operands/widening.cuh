// Packed weights against 16-bit x, with their blocks along the sum.
//
// x stays in the order of K, so lane 4g + t needs columns 2t and 2t + 1 of every 8, of rows g and
// g + 8. The four lanes of a row need the same scales, so lane t decodes those of the stage's chunk
// t and passes them to the others.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/hopper/operands/operand.cuh"

namespace mxmm::hopper {

template <typename C>
class WideningOperand {
  using W = typename C::W;
  using Code = typename W::Element;
  using Scale = typename W::Scale;
  using Element = typename C::Element;
  static constexpr bool kScalesCodes = Scale::kBits == 8;
  static constexpr int kScalePairs = kScalesCodes ? C::kChunkK / W::kBlock / 2 : 1;  // a chunk
  // See Piece: an e8m0 scale of at most 2 makes up the codes' deficit too.
  static constexpr bool kHasShortcut = Code::kBits < 8 && std::is_same_v<Scale, E8M0>;
  static constexpr int kWords = Code::kBits == 6 ? 12 : 8;   // that a lane loads of a chunk's row
  static constexpr int kScaledChunk = C::kRescales ? 0 : 1;  // that brings an fp32 scale
  static constexpr int kDeficit = cuda::kDeficitOf<Code, Element>;

 public:
  static constexpr RowOrder kOrder = RowOrder::kPlain;
  static constexpr float kFactor = 1 << cuda::kHeadroom<W>;

  __device__ void aim(const Arguments& args, const Ticket<C>& ticket) {
    const int t = threadIdx.x % 4;
    codes_ = Code::kBits == 6 ? fragment_row() * C::kBoxRowBytes
                              : swizzled(fragment_row(), Code::kBits == 8 ? 2 * t : 0);
    scales_ = scale_row_offset(args, ticket, fragment_row()) +
              (kScalesCodes ? t % C::kStageChunks * kScalePairs * 2 : 0);
    eight_rows_ = 8 * args.layout.scale_pitch;
  }

  __device__ void decode(uint32_t stage, int index, Fragments& to) {
    Loaded loaded;
    load(stage, index, loaded);
    if (index == 0) decode_own_scales(loaded.scales);
    if (C::kPromotes && index == kScaledChunk) {
      to.scales[0] = loaded.scales[0][0], to.scales[1] = loaded.scales[1][0];
      if constexpr (C::kRescales) own_[0][0] = take_power_of_two(to.scales[0]);
    }
    if (!kHasShortcut || small_) {
      decode_rows<false>(loaded, index, to);
    } else {
      decode_rows<true>(loaded, index, to);
    }
  }

  __device__ static float scale(const Fragments& of, int r) {
    return __uint_as_float(of.scales[W::kBlockRows == 1 ? r : 0]);
  }

 private:
  // A lane's part of a chunk, as stored. The first chunk of a stage brings the stage's scales.
  struct Loaded {
    uint32_t codes[2][kWords];
    uint32_t scales[2][2];
  };

  __device__ void load(uint32_t stage, int index, Loaded& to) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint32_t scales = stage + scales_ + r * eight_rows_;
      if constexpr (kScalesCodes) {
        using Half = Storage<8 * kScalePairs>;
        if (index == 0) to.scales[r][0] = ptx::load_shared<Half>(scales);
        if (index == 0) to.scales[r][1] = ptx::load_shared<Half>(scales + sizeof(Half));
      } else if constexpr (W::kHasScales) {
        if (index == kScaledChunk) {
          to.scales[r][0] = r == 0 || W::kBlockRows == 1 ? ptx::load_shared<uint32_t>(scales) : 0;
        }
      }
      const uint32_t row = stage + r * 8 * C::kBoxRowBytes;
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        uint32_t* codes = &to.codes[r][i];
        if constexpr (Code::kBits == 8) {
          *codes =
              ptx::load_shared<uint16_t>(row + (codes_ ^ (4 * index + i / 2) * 16) + i % 2 * 8);
        } else if (i % 4 == 0) {
          const int byte = 4 * (index * kWords + i);
          const auto v =
              ptx::load_shared<uint4>(row + (Code::kBits == 6 ? codes_ + byte : codes_ ^ byte));
          codes[0] = v.x, codes[1] = v.y, codes[2] = v.z, codes[3] = v.w;
        }
      }
    }
  }

  __device__ void decode_own_scales(const uint32_t (&bytes)[2][2]) {
    if constexpr (std::is_same_v<Scale, E4M3>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        own_[i / 2][i % 2] = cuda::e4m3_multipliers<W, Element>(bytes[i / 2][i % 2]);
      }
    } else if constexpr (kScalesCodes) {
      const uint32_t pairs[2] = {bytes[0][0] + (bytes[0][1] << 16),
                                 bytes[1][0] + (bytes[1][1] << 16)};
      constexpr uint32_t kRaise = kDeficit * 0x10001;
      // A byte that would reach NaN's 255 carries into bit 8.
      const uint32_t carries =
          ((pairs[0] + kRaise + 0x10001) | (pairs[1] + kRaise + 0x10001)) & 0x1000100;
      small_ = kHasShortcut && __all_sync(~0U, carries == 0);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        own_[r][0] = small_ ? (pairs[r] + kRaise) << 7 : cuda::unpack_e8m0_pair(pairs[r]);
      }
    }
  }

  // Returns an fp32 scale's power of two as a pair of bf16, within what that and every code can
  // take, and leaves the rest, which is at least 1/4. Inf and NaN go to the codes whole, as do
  // scales under which every code underflows.
  __device__ static uint32_t take_power_of_two(uint32_t& scale) {
    constexpr uint32_t kExponent = 0x7f800000;
    const float value = __uint_as_float(scale);
    const bool is_small = fabsf(value) < 1;  // and so may be subnormal
    const float lifted = is_small ? value * 0x1p24F : value;
    const uint32_t bits = min(max(__float_as_uint(lifted) & kExponent, 18U << 23), 245U << 23);
    const float power = __uint_as_float(bits) * (is_small ? 0x1p-24F : 1);
    const bool goes_whole = fabsf(value) < 0x1p-135F || (scale & kExponent) == kExponent;
    scale = __float_as_uint(goes_whole ? 1 : lifted * __uint_as_float((254U << 23) - bits));
    return cuda::as_bits(__float2bfloat162_rn(goes_whole ? value : power));
  }

  template <bool MakesUpDeficit>
  __device__ void decode_rows(const Loaded& loaded, int index, Fragments& to) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      uint32_t scales[kScalePairs];
#pragma unroll
      for (int i = 0; i < kScalePairs && kScalesCodes; ++i) {
        scales[i] = __shfl_sync(~0U, own_[r][i], index, 4);
      }
      uint32_t pairs[8];
      unpack<MakesUpDeficit>(loaded.codes[r], pairs);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if constexpr (kScalesCodes) {
          const int block = 8 * i / W::kBlock;
          pairs[i] = cuda::multiply_pairs<Element>(
              pairs[i], cuda::broadcast_half<Element>(scales[block / 2], block % 2));
        } else if constexpr (C::kRescales) {
          pairs[i] = cuda::multiply_pairs<Element>(pairs[i], own_[0][0]);
        }
        to.a[i / 2][i % 2 * 2 + r] = pairs[i];
      }
    }
    ptx::pin(to.a);
  }

  template <bool MakesUpDeficit>
  __device__ static void unpack(const uint32_t (&codes)[kWords], uint32_t (&pairs)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (Code::kBits == 8) {
        pairs[i] = cuda::unpack_fp8<Code, Element>(codes[i], 0);
      } else if constexpr (Code::kBits == 6) {
        const uint64_t eight = uint64_t{codes[3 * i / 2 + 1]} << 32 | codes[3 * i / 2];
        const uint32_t two = eight >> (threadIdx.x % 4 * 12 + i % 2 * 16);
        pairs[i] = cuda::place_fp6<Code, Element, 0>(ptx::prmt(two, two << 10, 0x7610));
      } else if (i % 4 == 0) {
        unpack_byte_t<MakesUpDeficit>(&codes[i], &pairs[i]);
      }
      if constexpr (MakesUpDeficit) {
        pairs[i] =
            cuda::multiply_pairs<Element>(pairs[i], cuda::power_of_two_pair<Element>(kDeficit));
      }
    }
  }

  // The two e2m1 codes in byte t of each of four words, in 16 instructions; compare unpack_e2m1.
  // `Other` gives the same by other selectors. Otherwise the compiler would lift this out of
  // decode's two branches, and leave their multiplies with nothing to run beside.
  template <bool Other>
  __device__ static void unpack_byte_t(const uint32_t* words, uint32_t* pairs) {
    const uint32_t twice = threadIdx.x % 4 * 0x1111 + (Other ? 0x0044 : 0x4400);  // both, doubled
    const uint32_t bytes[2] = {ptx::prmt(words[Other], words[!Other], twice),
                               ptx::prmt(words[2 + Other], words[2 + !Other], twice)};
    if constexpr (std::is_same_v<Element, BF16>) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t high = ptx::select_bits(0x01dc01dc, bytes[i] << 2, bytes[i]);
        pairs[2 * i] = ptx::prmt(high << 4, high, 0x5410) & 0x81c081c0;
        pairs[2 * i + 1] = ptx::prmt(high << 4, high, 0x7632) & 0x81c081c0;
      }
    } else {
      const uint32_t all = ptx::prmt(bytes[0], bytes[1], 0x6420);
      const uint32_t low = ptx::select_bits(0x0e0e0e0e, all << 1, all << 4);
      const uint32_t high = ptx::select_bits(0x0e0e0e0e, all >> 3, all);
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = ptx::prmt(low, high, 0x4000 + i * 0x1010) & 0x8e008e00;
    }
  }

  uint32_t codes_, scales_, eight_rows_;
  uint32_t own_[2][kScalePairs];
  bool small_ = false;
};

}  // namespace mxmm::hopper
