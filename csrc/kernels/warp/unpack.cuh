// Decodes codes and scales in registers, two to a word, into the 16-bit type that mma.sync takes.
// Every code and scale byte gets its true value: subnormal, negative, Inf and NaN ones too.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "formats/formats.h"
#include "ptx/bits.cuh"

namespace mxmm::cuda {

template <typename Element>
using Pair = std::conditional_t<std::is_same_v<Element, BF16>, __nv_bfloat162, __half2>;

template <typename P>
__device__ __forceinline__ P as_pair(uint32_t bits) {
  return *reinterpret_cast<const P*>(&bits);
}

template <typename P>
__device__ __forceinline__ uint32_t as_bits(P pair) {
  return *reinterpret_cast<const uint32_t*>(&pair);
}

template <typename Element>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return as_bits(__hmul2(as_pair<Pair<Element>>(a), as_pair<Pair<Element>>(b)));
}

// Both halves set to the low (0) or high (1) one. It folds into the multiply that uses it.
template <typename Element>
__device__ __forceinline__ uint32_t broadcast_half(uint32_t bits, int half) {
  const auto pair = as_pair<Pair<Element>>(bits);
  return as_bits(half == 0 ? Pair<Element>{pair.x, pair.x} : Pair<Element>{pair.y, pair.y});
}

template <typename Element>
constexpr int kExponentBias = std::is_same_v<Element, BF16> ? 127 : 15;

// 2^exponent in both halves.
template <typename Element>
__device__ constexpr uint32_t power_of_two_pair(int exponent) {
  return ((exponent + kExponentBias<Element>) << (std::is_same_v<Element, BF16> ? 7 : 10)) *
         0x10001U;
}

// Moving a code's bits to the bottom of the wider exponent field leaves its value times
// 2^-kDeficitOf. That holds for subnormal codes too, and one multiply makes it up exactly.
template <typename Code, typename Element>
constexpr int kDeficitOf = [] {
  if constexpr (Code::kBits < 8) return kExponentBias<Element> - Code::kBias;
  return 0;
}();

// Eight e2m1 codes; pairs[i] gets codes i and i + 4. Each select places two codes of each half, so
// the whole takes 11 instructions.
template <typename Element>
__device__ __forceinline__ void unpack_e2m1(uint32_t codes, uint32_t (&pairs)[4]) {
  if constexpr (std::is_same_v<Element, BF16>) {
    const uint32_t low = ptx::select_bits(0x01dc01dc, codes << 2, codes << 8);
    const uint32_t high = ptx::select_bits(0x01dc01dc, codes >> 6, codes);
    pairs[0] = low << 4 & 0x81c081c0;
    pairs[1] = low & 0x81c081c0;
    pairs[2] = high << 4 & 0x81c081c0;
    pairs[3] = high & 0x81c081c0;
  } else {
    const uint32_t even = ptx::select_bits(0x0e0e0e0e, codes << 1, codes << 4);
    const uint32_t odd = ptx::select_bits(0x0e0e0e0e, codes >> 3, codes);
    pairs[0] = even << 8 & 0x8e008e00;
    pairs[1] = odd << 8 & 0x8e008e00;
    pairs[2] = even & 0x8e008e00;
    pairs[3] = odd & 0x8e008e00;
  }
}

// The 6-bit codes at bit From of each half of `bits`, in three instructions. The addition carries
// the sign up to the top.
template <typename Code, typename Element, int From>
__device__ __forceinline__ uint32_t place_fp6(uint32_t bits) {
  constexpr int kTo = (std::is_same_v<Element, BF16> ? 7 : 10) - Code::kMantissaBits;
  const uint32_t codes = ptx::select_bits(0x003f003fU << From, bits, 0);
  const uint32_t moved = codes << std::max(kTo - From, 0) >> std::max(From - kTo, 0);
  return moved + (0x80008000U - (0x00200020U << kTo)) & (0x80008000U | 0x001f001fU << kTo);
}

// Codes 8 x index to 8 x index + 7 of a 6-bit stream, in unpack_e2m1's order. Codes i and i + 4 are
// three bytes apart, so they lie alike in their bytes.
template <typename Code, typename Element>
__device__ __forceinline__ void unpack_fp6(const uint32_t* words, int index, uint32_t (&pairs)[4]) {
  const uint32_t* from = words + 3 * index / 2;
  const uint32_t low = ptx::prmt(from[0], from[1], 0x4310 + index % 2 * 0x2222);
  const uint32_t high = ptx::prmt(from[0], from[1], 0x5421 + index % 2 * 0x2222);
  pairs[0] = place_fp6<Code, Element, 0>(low);
  pairs[1] = place_fp6<Code, Element, 6>(low);
  pairs[2] = place_fp6<Code, Element, 4>(high);
  pairs[3] = place_fp6<Code, Element, 10>(high);
}

// From eight values in the order of K to unpack_e2m1's order, and back.
__device__ __forceinline__ void to_e2m1_order(uint32_t (&p)[4]) {
  const uint32_t q[4] = {p[0], p[1], p[2], p[3]};
#pragma unroll
  for (int i = 0; i < 4; ++i) p[i] = ptx::prmt(q[i / 2], q[i / 2 + 2], i % 2 ? 0x7632 : 0x5410);
}

__device__ __forceinline__ void from_e2m1_order(uint32_t (&p)[4]) {
  const uint32_t q[4] = {p[0], p[1], p[2], p[3]};
#pragma unroll
  for (int i = 0; i < 4; ++i)
    p[i] = ptx::prmt(q[i % 2 * 2], q[i % 2 * 2 + 1], i / 2 ? 0x7632 : 0x5410);
}

// The two FP8 codes in the low (0) or high (1) half of `codes`.
template <typename Code, typename Element>
__device__ __forceinline__ uint32_t unpack_fp8(uint32_t codes, int half) {
  if constexpr (std::is_same_v<Element, BF16>) {
    // FP8 has at most 4 significant bits, so fp32's upper half is exact.
    const float2 wide = __half22float2(as_pair<__half2>(unpack_fp8<Code, F16>(codes, half)));
    return ptx::prmt(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
  } else if constexpr (std::is_same_v<Code, E5M2>) {
    return ptx::prmt(codes, 0, half ? 0x3424 : 0x1404);
  } else {
#if __CUDA_ARCH__ >= 890
    return as_bits(__nv_cvt_fp8x2_to_halfraw2(codes >> 16 * half, __NV_E4M3));
#else
    const uint32_t placed = ptx::prmt(codes, 0, half ? 0xb3a2 : 0x9180) << 7 & 0xbf80bf80;
    // Only NaN's magnitude carries into the top exponent bit, which makes it an fp16 NaN.
    const uint32_t nan = (placed + 0x00800080) & 0x40004000;
    return multiply_pairs<F16>(placed | nan, power_of_two_pair<F16>(8));
#endif
  }
}

// Eight FP8 codes, in order.
template <typename Code, typename Element>
__device__ __forceinline__ void unpack_fp8(uint2 codes, uint32_t (&pairs)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    pairs[i] = unpack_fp8<Code, Element>(i < 2 ? codes.x : codes.y, i % 2);
}

// A shift alone would make byte 0 zero and byte 255 Inf. The upper half is the same number in bf16.
__device__ __forceinline__ float unpack_e8m0(uint32_t byte) {
  const float floored = __uint_as_float(max(byte << 23, 1U << 22));
  return __fmaf_rn(floored, 0.0F, floored);
}

// An e4m3 scale makes up the e2m1 deficit too, all but the 2^7 that would make 448 overflow.
template <typename W>
constexpr int kHeadroom = std::is_same_v<typename W::Scale, E4M3> ? 7 : 0;

// Two e4m3 scales, from the low 16 bits, as multipliers for unpacked e2m1 codes.
template <typename W, typename Element>
__device__ __forceinline__ uint32_t e4m3_multipliers(uint32_t bytes) {
  return multiply_pairs<Element>(
      unpack_fp8<E4M3, Element>(bytes, 0),
      power_of_two_pair<Element>(kDeficitOf<typename W::Element, Element> - kHeadroom<W>));
}

// Two e8m0 scales, one in each half, as bf16; see unpack_e8m0.
__device__ __forceinline__ uint32_t unpack_e8m0_pair(uint32_t halves) {
  const auto floored = as_pair<__nv_bfloat162>(__vmaxu2(halves << 7, 0x00400040));
  return as_bits(__hfma2(floored, as_pair<__nv_bfloat162>(0), floored));
}

}  // namespace mxmm::cuda
