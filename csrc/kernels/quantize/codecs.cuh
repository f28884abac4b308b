// The codecs of formats/elements.h for a 32-bit word of values at a time, with the same results.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "formats/elements.h"
#include "kernels/warp/unpack.cuh"
#include "ptx/bits.cuh"

namespace mxmm::cuda {

#if __CUDA_ARCH__ >= 890
constexpr bool kHasFp8Conversions = true;
#else
constexpr bool kHasFp8Conversions = false;
#endif

template <typename Type>
constexpr int kPerWord = 32 / Type::kBits;

template <typename Type>
constexpr auto kFp8Kind = std::is_same_v<Type, E4M3> ? __NV_E4M3 : __NV_E5M2;

// Value `index` of a word. Callers unroll, so that neighbours share a paired conversion.
template <typename Type>
__device__ __forceinline__ float unpack(uint32_t word, int index) {
  if constexpr (std::is_same_v<Type, BF16>) {
    return bit_cast<float>(index == 0 ? word << 16 : word & 0xffff0000U);
  } else if constexpr (std::is_same_v<Type, F16>) {
    return index == 0 ? __low2float(as_pair<__half2>(word)) : __high2float(as_pair<__half2>(word));
  } else if constexpr (Type::kBits < 8) {
    // With its exponent in fp32's lowest exponent bits, a code is its value x 2^(bias - 127).
    constexpr int kShift = 23 - Type::kMantissaBits;
    const int32_t spread = static_cast<int32_t>(word << (32 - Type::kBits * (index + 1))) >>
                           (32 - Type::kBits - kShift);
    return bit_cast<float>(spread & (1U << 31 | Type::kMaxCode << kShift)) *
           power_of_two(127 - Type::kBias);
  } else if constexpr (Type::kBits == 8 && kHasFp8Conversions) {
    const __half2 pair = __nv_cvt_fp8x2_to_halfraw2(word >> index / 2 * 16, kFp8Kind<Type>);
    return unpack<F16>(as_bits(pair), index % 2);
  } else {
    return Type::decode(static_cast<uint32_t>(word >> index * Type::kBits));
  }
}

// Eight e2m1 codes. A code is piecewise linear in the magnitude: it climbs by 4 from 0 to 2, by 2
// from there to 4 and by 1 from there to 6, where it stays. Each climb is a saturating operation,
// and adding them to 2^23 rounds to nearest even. This leaves the narrower integer pipe almost
// idle.
__device__ __forceinline__ uint32_t pack_e2m1(const float* values) {
  constexpr float kRounder = 0x1p23F;
  uint32_t magnitudes = 0;
  uint32_t signs = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) {
    const float magnitude = fabsf(values[i]);
    float code = fmaf(__saturatef(0.5F * magnitude), 4, kRounder);
    code = fmaf(__saturatef(fmaf(0.5F, magnitude, -1)), 2, code);
    code += __saturatef(fmaf(0.5F, magnitude, -2));
    magnitudes = magnitudes * 16 + bit_cast<uint32_t>(code);
    signs = __funnelshift_l(bit_cast<uint32_t>(values[i]), signs, 4);
  }
  return (magnitudes - bit_cast<uint32_t>(kRounder) * 0x11111111U) | (signs & 0x88888888U);
}

// A word's worth of values, which must be finite unless the type is dense.
template <typename Type>
__device__ __forceinline__ uint32_t pack(const float* values) {
  if constexpr (std::is_same_v<Type, BF16>) {
    return as_bits(__floats2bfloat162_rn(values[0], values[1]));
  } else if constexpr (std::is_same_v<Type, F16>) {
    return as_bits(__floats2half2_rn(values[0], values[1]));
  } else if constexpr (std::is_same_v<Type, E2M1>) {
    return pack_e2m1(values);
  } else if constexpr (Type::kBits == 8 && kHasFp8Conversions) {
    const auto pair = [&](int i) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({values[i], values[i + 1]}, __NV_SATFINITE, kFp8Kind<Type>);
    };
    return pair(0) | pair(2) << 16;
  } else {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kPerWord<Type>; ++i) word |= Type::encode(values[i]) << i * Type::kBits;
    return word;
  }
}

// Four FP6 codes, in the low 24 bits. Scaled so that their subnormals coincide, an FP6 type is the
// first 32 magnitudes of the FP8 type with the same mantissa.
template <typename Type>
__device__ __forceinline__ uint32_t pack_fp6(const float* values) {
  using Wide = std::conditional_t<Type::kMantissaBits == E4M3::kMantissaBits, E4M3, E5M2>;
  float scaled[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) scaled[i] = values[i] * power_of_two(Type::kBias - Wide::kBias);
  const uint32_t bytes = pack<Wide>(scaled);
  const uint32_t saturated = ptx::prmt((bytes & 0x7f7f7f7f) + 0x60606060, 0, 0xba98);
  const uint32_t codes = ((bytes | saturated) & 0x1f1f1f1f) | (bytes >> 2 & 0x20202020);
  const uint32_t pairs = ptx::select_bits(0x003f003f, codes, codes >> 2);
  return ptx::select_bits(0xfff, pairs, pairs >> 4);
}

// Two pairs of fp16 as e4m3. If they came from e5m2 they go back to it, the upper half of an fp16,
// since a conversion would make Inf finite.
template <typename From>
__device__ __forceinline__ uint32_t narrow_to_fp8(uint32_t low, uint32_t high) {
  if constexpr (std::is_same_v<From, E5M2>) return ptx::prmt(low, high, 0x7531);
  return ptx::narrow_to_e4m3(low, high);
}

// A scale type that uses the device's conversions where there are any.
template <typename Type>
struct Native : Type {};

template <>
struct Native<E4M3> : E4M3 {
  __device__ __forceinline__ static float decode(uint32_t code) { return unpack<E4M3>(code, 0); }
  __device__ __forceinline__ static uint32_t encode(float value) {
    // Not through pack: CUDA 13.0's ptxas fuses its two conversions, and then gives a wrong value
    // to any 16-bit arithmetic on the first one's result.
    if constexpr (kHasFp8Conversions) {
      return ptx::keep(__nv_cvt_float2_to_fp8x2({value, 0}, __NV_SATFINITE, __NV_E4M3));
    } else {
      return E4M3::encode(value);
    }
  }
};

// The widest access, of up to 16 bytes, that fits `bytes` a whole number of times.
constexpr int access_bytes(int bytes) { return bytes % 16 == 0 ? 16 : bytes & -bytes; }

// Consecutive values in registers, as they lie in memory. FP6 takes whole words.
template <typename Type, int Count>
struct alignas(access_bytes(Type::kBits == 6 ? ceil_div(6 * Count, 32) * 4
                                             : Count * Type::kBits / 8)) Chunk {
  static constexpr int kBytes = Count * Type::kBits / 8;
  std::conditional_t<kBytes == 2, uint16_t, uint32_t> words[ceil_div(kBytes, 4)];

  __device__ __forceinline__ float operator[](int index) const {
    if constexpr (Type::kBits == 6) {
      const int bit = 6 * index;
      return unpack<Type>(__funnelshift_r(words[bit / 32], words[(bit + 5) / 32], bit), 0);
    } else {
      return unpack<Type>(words[index / kPerWord<Type>], index % kPerWord<Type>);
    }
  }

  __device__ __forceinline__ static Chunk of(const float (&values)[Count]) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kBytes / 4; ++i) {
      if constexpr (Type::kBits == 6) {
        // Three words hold four quads, and each word has bytes of two.
        const float* quad = values + 4 * (i + i / 3);
        const uint32_t selector = i % 3 == 0 ? 0x4210 : i % 3 == 1 ? 0x5421 : 0x6542;
        chunk.words[i] = __byte_perm(pack_fp6<Type>(quad), pack_fp6<Type>(quad + 4), selector);
      } else {
        chunk.words[i] = pack<Type>(values + i * kPerWord<Type>);
      }
    }
    return chunk;
  }
};

}  // namespace mxmm::cuda
