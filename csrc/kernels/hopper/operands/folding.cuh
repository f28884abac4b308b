// Weights with byte scales against FP8 x. Each code becomes the FP8 value nearest to code x scale
// over a power of two that its row's largest scale gives, and which then multiplies the row's sums.
// x is interleaved, so that lane t takes columns 32t to 32t + 31 of a chunk, as they lie.
//
// A chunk takes load_scales, and then load and decode for each half in turn.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/hopper/operands/operand.cuh"
#include "kernels/quantize/codecs.cuh"

namespace mxmm::hopper {

// Where a lane's codes and scales lie in a stage, and the largest scales of its two rows.
template <typename C>
class FoldedRows {
  using W = typename C::W;
  static constexpr bool kIsMx = std::is_same_v<typename W::Scale, E8M0>;
  static constexpr int kLaneBytes = 4 * W::Element::kBits;

 public:
  static constexpr RowOrder kOrder = RowOrder::kPlain;

  __device__ void aim(const Arguments& args, const Ticket<C>& ticket) {
    const int t = threadIdx.x % 4;
    const int row = fragment_row();
    codes_ = W::Element::kBits == 6 ? row * C::kBoxRowBytes + t * kLaneBytes
                                    : swizzled(row, t * kLaneBytes);
    scales_ = scale_row_offset(args, ticket, row) + t * 32 / W::kBlock;
    eight_rows_ = 8 * args.layout.scale_pitch;
    largest_ = ticket.largest_scales[row] | ticket.largest_scales[row + 8] << (kIsMx ? 16 : 8);
    if constexpr (!kIsMx) largest_ = multipliers_for(largest_);
  }

  // Undoes the rows' powers of two.
  template <int Count>
  __device__ void scale_rows(float (&sums)[Count]) const {
    const auto pair = cuda::as_pair<__half2>(largest_);
    const float scales[2] = {
        kIsMx ? cuda::unpack_e8m0(largest_ & 0xffff) : __fdividef(1, __low2float(pair)),
        kIsMx ? cuda::unpack_e8m0(largest_ >> 16) : __fdividef(1, __high2float(pair))};
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] *= scales[i / 2 % 2];
  }

  __device__ void load_scales(uint32_t stage, int index, uint32_t (&to)[2]) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      to[r] = ptx::load_shared<Storage<8 * 32 / W::kBlock>>(stage + scales_ + r * eight_rows_ +
                                                            index * C::kChunkK / W::kBlock);
    }
  }

 protected:
  // How many binades each row's e8m0 scale lies below its largest, up to `most`, in two halves.
  __device__ uint32_t depths(const uint32_t (&scales)[2], uint32_t most) const {
    return __vminu2(largest_ - (scales[0] + (scales[1] << 16)), most * 0x10001);
  }

  uint32_t codes_;
  // One row in each half: the e8m0 byte, or the fp16 that takes an e4m3 scale to between 32 and 64.
  uint32_t largest_;

 private:
  __device__ static uint32_t multipliers_for(uint32_t bytes) {
    const uint32_t scales = cuda::unpack_fp8<E4M3, F16>(bytes, 0);
    const uint32_t exponents = __vmaxu2(scales & 0x7c007c00, cuda::power_of_two_pair<F16>(-9));
    const uint32_t powers = cuda::power_of_two_pair<F16>(5 + 15) - exponents;
    // The product is zero, or NaN in a row that has a NaN scale.
    return cuda::as_bits(__hfma2(cuda::as_pair<__half2>(scales), cuda::as_pair<__half2>(0),
                                 cuda::as_pair<__half2>(powers)));
  }

  uint32_t scales_, eight_rows_;
};

// 4-bit codes select bytes of a table's entry, which holds the eight values under one scale.
template <typename C>
class LookupOperand : public FoldedRows<C> {
  static constexpr bool kIsMx = std::is_same_v<typename C::W::Scale, E8M0>;
  static constexpr int kLift = 6;  // 6 x 2^6 is the most that e4m3 holds
  static constexpr int kEntries = C::kShape.table_bytes() / sizeof(uint2);

 public:
  static constexpr float kFactor = kIsMx ? 1.0F / (1 << kLift) : 1;

  // MXFP4 has an entry for each depth. NVFP4 has one for each fp16 of four significant bits.
  __device__ static void fill_table(uint32_t table) {
#pragma unroll
    for (int first = 0; first < kEntries; first += kConsumers) {
      const int entry = first + threadIdx.x;
      if (entry >= kEntries) break;
      const float scale =
          kIsMx ? power_of_two(kLift - entry) : __half2float(__ushort_as_half(entry << 7));
      float values[8];
#pragma unroll
      for (int code = 0; code < 8; ++code) values[code] = E2M1::decode(code) * scale;
      ptx::store_shared(table + 8 * entry, cuda::Chunk<E4M3, 8>::of(values));
    }
  }

  __device__ explicit LookupOperand(uint32_t table) : table_(table) {}

  struct Loaded {
    uint32_t scales[2];
    uint32_t offsets[2];  // of each row's two entries, with NVFP4
    uint2 entries[2][2];  // [half][row]
    uint4 words[2];
  };

  __device__ void load(uint32_t stage, int index, int half, Loaded& to) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if constexpr (kIsMx) {
        to.entries[half][r] =
            half ? to.entries[0][r] : entry_at(this->depths(to.scales, kEntries - 1) * 8, r);
      } else {
        if (half == 0) {
          const uint32_t scales =
              cuda::multiply_pairs<F16>(cuda::unpack_fp8<E4M3, F16>(to.scales[r], 0),
                                        cuda::broadcast_half<F16>(this->largest_, r));
          to.offsets[r] = scales >> 4 & 0x0ff80ff8;
        }
        to.entries[half][r] = entry_at(to.offsets[r], half);
      }
    }
#pragma unroll
    for (int r = 0; r < 2 && half == 0; ++r) {
      to.words[r] =
          ptx::load_shared<uint4>(stage + r * 8 * kChunkRowBytes + (this->codes_ ^ 64 * index));
    }
  }

  __device__ void decode(const Loaded& loaded, int half, Fragments& to) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint2 entry = loaded.entries[half][r];
      const uint4& v = loaded.words[r];
      const uint32_t words[2] = {half ? v.z : v.x, half ? v.w : v.y};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t magnitudes = words[i] & 0x77777777;
#pragma unroll
        for (int four = 0; four < 2; ++four) {
          const uint32_t signs = ptx::prmt(words[i] << 4, words[i], four ? 0x7362 : 0x5140);
          to.a[2 * half + i][2 * four + r] = ptx::flip_bits(
              0x80808080, signs, ptx::prmt(entry.x, entry.y, magnitudes >> 16 * four));
        }
      }
    }
  }

 private:
  __device__ uint2 entry_at(uint32_t offsets, int half) const {
    return ptx::load_shared<uint2>(table_ + (half ? offsets >> 16 : offsets & 0xffff));
  }

  uint32_t table_;
};

// 6- and 8-bit codes are widened to fp16, scaled there, and narrowed again.
template <typename C>
class RescalingOperand : public FoldedRows<C> {
  using Code = typename C::W::Element;
  // FP6 comes to fp16 far too small, and the largest multiplier leaves it this many binades higher.
  static constexpr int kLift = Code::kBits == 6 ? 15 - cuda::kDeficitOf<Code, F16> : 0;
  static constexpr int kDeepest = 24;  // fp16's least power of two

 public:
  static constexpr float kFactor = 1.0F / (1 << kLift);

  struct Loaded {
    uint32_t scales[2];
    uint32_t multipliers;
    uint32_t words[2][Code::kBits];
  };

  __device__ void load(uint32_t stage, int /*index*/, int half, Loaded& to) const {
    if (half == 0) {
      to.multipliers = cuda::power_of_two_pair<F16>(15) - (this->depths(to.scales, kDeepest) << 10);
      if constexpr (Code::kBits == 8) {
        to.multipliers = cuda::multiply_pairs<F16>(to.multipliers, 0x02000200);  // 2^-15
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) load_row(stage + r * 8 * C::kBoxRowBytes, half, to.words[r]);
  }

  __device__ void decode(const Loaded& loaded, int half, Fragments& to) const {
    const uint32_t multipliers = loaded.multipliers;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto& words = loaded.words[r];
#pragma unroll
      for (int step = 2 * half; step < 2 * half + 2; ++step) {
        uint32_t pairs[4];
        if constexpr (Code::kBits == 6) {
          cuda::unpack_fp6<Code, F16>(words, step, pairs);
        } else if constexpr (std::is_same_v<Code, E4M3>) {
          ptx::widen_e4m3(words[2 * step], pairs[0], pairs[1]);
          ptx::widen_e4m3(words[2 * step + 1], pairs[2], pairs[3]);
        } else {
          cuda::unpack_fp8<Code, F16>({words[2 * step], words[2 * step + 1]}, pairs);
        }
#pragma unroll
        for (uint32_t& pair : pairs) {
          pair = cuda::multiply_pairs<F16>(pair, cuda::broadcast_half<F16>(multipliers, r));
        }
        const uint32_t low = cuda::narrow_to_fp8<Code>(pairs[0], pairs[1]);
        const uint32_t high = cuda::narrow_to_fp8<Code>(pairs[2], pairs[3]);
        to.a[step][r] = Code::kBits == 6 ? ptx::prmt(low, high, 0x6420) : low;
        to.a[step][2 + r] = Code::kBits == 6 ? ptx::prmt(low, high, 0x7531) : high;
      }
    }
  }

 private:
  __device__ void load_row(uint32_t row, int half, uint32_t (&words)[Code::kBits]) const {
    if constexpr (Code::kBits == 6) {
#pragma unroll
      for (int i = 2 * half; i < 2 + half; ++i) {
        const auto v = ptx::load_shared<uint2>(row + this->codes_ + 8 * i);
        words[2 * i] = v.x, words[2 * i + 1] = v.y;
      }
    } else {
      const auto v = ptx::load_shared<uint4>(row + (this->codes_ ^ 16 * half));
      uint32_t* four = &words[4 * half];
      four[0] = v.x, four[1] = v.y, four[2] = v.z, four[3] = v.w;
    }
  }
};

}  // namespace mxmm::hopper
