// Operands for weights whose blocks lie along the sum; see operand.cuh. x stays in the order of K,
// so lane 4g + t needs columns 2t and 2t + 1 of every 8, of rows g and g + 8.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/hopper/operand.cuh"

namespace mxmm::hopper {

// Weights that the tensor cores take as they are: dense ones, and FP8 against FP8.
template <typename C>
class PlainOperand {
 public:
  static constexpr RowOrder kOrder = RowOrder::kPlain;
  static constexpr float kFactor = 1;

  __device__ void aim(const Arguments& args, const Ticket<C>& ticket) {
    codes_ = swizzled(threadIdx.x / 32 * 16 + threadIdx.x % 16, threadIdx.x % 32 / 16 * 16);
    scales_ = scale_row_offset(args, ticket, fragment_row());
  }

  __device__ void begin(uint32_t) {}

  __device__ void decode(uint32_t stage, int index, Fragments& to) const {
    decode_half(stage, index, 0, to);
    decode_half(stage, index, 1, to);
  }

  __device__ void decode_half(uint32_t stage, int, int half, Fragments& to) const {
#pragma unroll
    for (int step = 2 * half; step < 2 * half + 2; ++step) {
      const uint4 v = ptx::ldmatrix(stage + (codes_ ^ 32 * step));
      to.a[step][0] = v.x, to.a[step][1] = v.y, to.a[step][2] = v.z, to.a[step][3] = v.w;
    }
    if (C::W::kHasScales && (half == 0 || C::W::kBlockRows == 1)) {
      to.scales[half] = ptx::load_shared<uint32_t>(stage + scales_ + half * 8 * sizeof(float));
    }
  }

  __device__ static float scale(const Fragments& of, int r) {
    return C::W::kHasScales ? __uint_as_float(of.scales[C::W::kBlockRows == 1 ? r : 0]) : 1;
  }

 private:
  uint32_t codes_, scales_;
};

// Packed weights against 16-bit x. The four lanes of a row need the same scales, so lane t decodes
// those of the stage's chunk t and passes them to the others.
template <typename C>
class WideningOperand {
  using W = typename C::W;
  using Code = typename W::Element;
  using Scale = typename W::Scale;
  using Element = typename C::Element;
  static constexpr bool kScalesCodes = Scale::kBits == 8;
  static constexpr int kScalePairs = kScalesCodes ? C::kChunkK / W::kBlock / 2 : 1;  // a chunk
  // See Piece: an e8m0 scale of at most 2 makes up the e2m1 deficit too.
  static constexpr bool kHasShortcut = Code::kBits == 4 && std::is_same_v<Scale, E8M0>;
  static constexpr int kDeficit = cuda::kE2m1Deficit<Element>;

 public:
  static constexpr RowOrder kOrder = RowOrder::kPlain;
  static constexpr float kFactor = 1 << kHeadroom<W>;

  __device__ void aim(const Arguments& args, const Ticket<C>& ticket) {
    const int t = threadIdx.x % 4;
    codes_ = swizzled(fragment_row(), Code::kBits == 8 ? 2 * t : 0);
    scales_ = scale_row_offset(args, ticket, fragment_row()) +
              (kScalesCodes ? t % C::kStageChunks * kScalePairs * 2 : 0);
    eight_rows_ = 8 * args.layout.scale_pitch;
  }

  __device__ void begin(uint32_t stage) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint32_t at = stage + scales_ + r * eight_rows_;
      if constexpr (std::is_same_v<Scale, E4M3>) {
        own_[r][0] = e4m3_multipliers<W, Element>(ptx::load_shared<uint16_t>(at));
        own_[r][1] = e4m3_multipliers<W, Element>(ptx::load_shared<uint16_t>(at + 2));
      } else if constexpr (std::is_same_v<Scale, E8M0>) {
        own_[r][0] = ptx::load_shared<uint8_t>(at) + (ptx::load_shared<uint8_t>(at + 1) << 16);
      }
    }
    if constexpr (kHasShortcut) {
      const uint32_t raised[2] = {own_[0][0] + kDeficit * 0x10001, own_[1][0] + kDeficit * 0x10001};
      // A byte that would reach NaN's 255 carries into bit 8.
      small_ = __all_sync(~0U, (((raised[0] + 0x10001) | (raised[1] + 0x10001)) & 0x1000100) == 0);
#pragma unroll
      for (int r = 0; r < 2; ++r)
        own_[r][0] = small_ ? raised[r] << 7 : unpack_e8m0_pair(own_[r][0]);
    } else if constexpr (std::is_same_v<Scale, E8M0>) {
#pragma unroll
      for (int r = 0; r < 2; ++r) own_[r][0] = unpack_e8m0_pair(own_[r][0]);
    }
  }

  __device__ void decode(uint32_t stage, int index, Fragments& to) const {
    uint32_t scales[2][kScalePairs];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int i = 0; i < kScalePairs && kScalesCodes; ++i) {
        scales[r][i] = __shfl_sync(~0U, own_[r][i], index, 4);
      }
      if (C::kPromotes && index == 1) {
        to.scales[r] = ptx::load_shared<uint32_t>(stage + scales_ + r * eight_rows_);
      }
      unpack_row(stage + r * 8 * kChunkRowBytes, index, r, to);
    }
    if constexpr (kHasShortcut) {
      if (!small_)
        multiply(to, [](int, int) { return cuda::power_of_two_pair<Element>(kDeficit); });
    }
    if constexpr (kScalesCodes) {
      multiply(to, [&](int step, int r) {
        const int block = step * 16 / W::kBlock;
        return cuda::broadcast_half<Element>(scales[r][block / 2], block % 2);
      });
    }
  }

  __device__ static float scale(const Fragments& of, int r) {
    return __uint_as_float(of.scales[r]);
  }

 private:
  __device__ void unpack_row(uint32_t row, int index, int r, Fragments& to) const {
    if constexpr (Code::kBits == 4) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t pairs[4];
        unpack_byte_t(ptx::load_shared<uint4>(row + (codes_ ^ (2 * index + half) * 16)), pairs);
#pragma unroll
        for (int i = 0; i < 4; ++i) to.a[2 * half + i / 2][i % 2 * 2 + r] = pairs[i];
      }
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t at = row + (codes_ ^ (4 * index + i / 2) * 16) + i % 2 * 8;
        to.a[i / 2][i % 2 * 2 + r] =
            cuda::unpack_fp8<Code, Element>(ptx::load_shared<uint16_t>(at), 0);
      }
    }
  }

  // The two e2m1 codes in byte t of each word, in 16 instructions; compare unpack_e2m1.
  __device__ static void unpack_byte_t(const uint4& words, uint32_t (&pairs)[4]) {
    const uint32_t twice = threadIdx.x % 4 * 0x1111 + 0x4400;  // byte t of both words, each doubled
    const uint32_t bytes[2] = {ptx::prmt(words.x, words.y, twice),
                               ptx::prmt(words.z, words.w, twice)};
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

  template <typename Factor>
  __device__ static void multiply(Fragments& fragments, const Factor& factor) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      uint32_t& pair = fragments.a[i / 4][i % 4];
      pair = cuda::multiply_pairs<Element>(pair, factor(i / 4, i % 2));
    }
  }

  uint32_t codes_, scales_, eight_rows_;
  uint32_t own_[2][kScalePairs];
  bool small_ = true;
};

// MXFP4 against FP8 x. The largest of a chunk's four scales multiplies the chunk's sums; each code
// becomes the e4m3 nearest to code x 2^6 x its scale / the largest. That is exact while the scales
// lie within 2^14 of each other. x is interleaved, so that lane t takes all of block t.
template <typename C>
class FoldingOperand {
  static constexpr int kLift = 6;  // 6 x 2^6 is the most that e4m3 holds

 public:
  static constexpr RowOrder kOrder = RowOrder::kPlain;
  static constexpr float kFactor = 1.0F / (1 << kLift);

  // Entry d holds the eight magnitudes for a block that lies d binades below the largest.
  __device__ static void fill_table(uint32_t table) {
    if (threadIdx.x >= kFoldEntries * 8) return;
    const float value = E2M1::decode(threadIdx.x % 8) * power_of_two(kLift - threadIdx.x / 8);
    ptx::store_shared<uint8_t>(table + threadIdx.x, E4M3::encode(value));
  }

  __device__ explicit FoldingOperand(uint32_t table) : table_(table) {}

  __device__ void aim(const Arguments& args, const Ticket<C>& ticket) {
    const int t = threadIdx.x % 4;
    codes_ = swizzled(fragment_row(), 16 * t);
    scales_ = scale_row_offset(args, ticket, fragment_row()) + t;
    eight_rows_ = 8 * args.layout.scale_pitch;
  }

  __device__ void begin(uint32_t) {}

  __device__ void decode_half(uint32_t stage, int index, int r, Fragments& to) {
    const auto v = ptx::load_shared<uint4>(stage + r * 8 * kChunkRowBytes + (codes_ ^ 64 * index));
    if (r == 0) {
      // One row in each half.
      const uint32_t own =
          ptx::load_shared<uint8_t>(stage + scales_ + 4 * index) +
          (ptx::load_shared<uint8_t>(stage + eight_rows_ + scales_ + 4 * index) << 16);
      uint32_t largest = __vmaxu2(own, __shfl_xor_sync(~0U, own, 1));
      largest = __vmaxu2(largest, __shfl_xor_sync(~0U, largest, 2));
      below_ = __vminu2(largest - own, (kFoldEntries - 1) * 0x10001) * 8;
      to.scales[0] = unpack_e8m0_pair(largest);
    }
    const auto entry = ptx::load_shared<uint2>(table_ + (r ? below_ >> 16 : below_ & 0xffff));
    const uint32_t words[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint32_t magnitudes = words[step] & 0x77777777;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t signs = ptx::prmt(words[step] << 4, words[step], half ? 0x7362 : 0x5140);
        to.a[step][2 * half + r] = ptx::select_bits(
            0x80808080, signs, ptx::prmt(entry.x, entry.y, magnitudes >> 16 * half));
      }
    }
  }

  __device__ static float scale(const Fragments& of, int r) {
    return __uint_as_float(r ? of.scales[0] & 0xffff0000 : of.scales[0] << 16);
  }

 private:
  uint32_t table_, codes_, scales_, eight_rows_, below_;
};

}  // namespace mxmm::hopper
