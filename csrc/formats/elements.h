// Codecs for single numbers, shared by host and device. These are the plain definitions; the matmul
// kernels decode several codes at a time in kernels/warp/unpack.cuh.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define MXMM_INLINE __host__ __device__ __forceinline__
#else
#define MXMM_INLINE inline __attribute__((always_inline))
#endif

namespace mxmm {

template <typename To, typename From>
MXMM_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
#ifdef __CUDA_ARCH__
  // Under _FORTIFY_SOURCE, which Ubuntu's compiler sets, memcpy is a checked call. nvcc sees
  // through that too late to keep arrays in registers.
  return *reinterpret_cast<const To*>(&from);
#else
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
#endif
}

template <typename T>
MXMM_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

constexpr uint32_t kFloatInfBits = 0x7f800000U;
constexpr uint32_t kFloatNanBits = 0x7fc00000U;

// 2^exponent, for exponents in fp32's normal range.
MXMM_INLINE float power_of_two(int exponent) {
  return bit_cast<float>(static_cast<uint32_t>(exponent + 127) << 23);
}

enum class Specials : uint8_t {
  kNone,     // every code is a number
  kNanOnly,  // the all-ones magnitude is NaN
  kIeee,     // the all-ones exponent holds Inf and NaN
};

// A sign, exponent and mantissa with subnormals, narrower in range than fp32.
template <int ExponentBits, int MantissaBits, Specials Kind>
struct Minifloat {
  static constexpr int kBits = 1 + ExponentBits + MantissaBits;
  static constexpr int kMantissaBits = MantissaBits;
  static constexpr int kBias = (1 << (ExponentBits - 1)) - 1;
  static constexpr uint32_t kSignBit = 1U << (kBits - 1);
  static constexpr uint32_t kNanCode = kSignBit - 1;  // means nothing under Specials::kNone
  static constexpr uint32_t kMaxCode =
      kSignBit - 1 - (Kind == Specials::kIeee ? 1U << MantissaBits : Kind == Specials::kNanOnly);
  static constexpr int kMaxExponent = static_cast<int>(kMaxCode >> MantissaBits) - kBias;
  static constexpr float kMax =
      static_cast<float>((1U << MantissaBits) + kMaxCode % (1U << MantissaBits)) /
      (1 << MantissaBits) * (1 << kMaxExponent);

  // No step passes through an fp32 subnormal, which is slow on CPUs and may be flushed.
  MXMM_INLINE static float decode(uint32_t code) {
    const uint32_t magnitude = code & (kSignBit - 1);
    uint32_t bits = (magnitude << (23 - MantissaBits)) + ((127 - kBias) << 23);
    if (magnitude < 1U << MantissaBits) {
      bits = bit_cast<uint32_t>(2 * bit_cast<float>(bits) - power_of_two(1 - kBias));
    }
    if (Kind != Specials::kNone && magnitude > kMaxCode) {
      bits = Kind == Specials::kIeee && magnitude == kMaxCode + 1 ? kFloatInfBits : kFloatNanBits;
    }
    return bit_cast<float>(bits | (code & kSignBit) << (32 - kBits));
  }

  // Rounds a non-negative number to nearest even, without saturating. Adding a power of two whose
  // last place is the target's last place makes the fp32 adder do the rounding.
  MXMM_INLINE static uint32_t round_magnitude(float magnitude) {
    constexpr uint32_t kMinNormal = (128 - kBias) << 23;
    const uint32_t exponent = bit_cast<uint32_t>(magnitude) & kFloatInfBits;
    const uint32_t binade = exponent < kMinNormal ? kMinNormal : exponent;
    const uint32_t magic = binade + ((23 - MantissaBits) << 23);
    const uint32_t steps = bit_cast<uint32_t>(magnitude + bit_cast<float>(magic)) - magic;
    return steps + ((binade - kMinNormal) >> (23 - MantissaBits));
  }

  // Rounds to nearest even and saturates. NaN is the caller's concern: it saturates too.
  MXMM_INLINE static uint32_t encode(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    const auto magnitude = bit_cast<float>(bits & 0x7fffffffU);
    return round_magnitude(magnitude < kMax ? magnitude : kMax) | (bits >> 31) * kSignBit;
  }
};

using E2M1 = Minifloat<2, 1, Specials::kNone>;
using E2M3 = Minifloat<2, 3, Specials::kNone>;
using E3M2 = Minifloat<3, 2, Specials::kNone>;
using E4M3 = Minifloat<4, 3, Specials::kNanOnly>;
using E5M2 = Minifloat<5, 2, Specials::kIeee>;

// The MX scale: byte b is 2^(b-127). Byte 0 is 2^-127, not zero, and 255 is NaN.
struct E8M0 {
  static constexpr int kBits = 8;
  static constexpr uint32_t kNanCode = 255;

  MXMM_INLINE static float decode(uint32_t code) {
    if (code == kNanCode) return bit_cast<float>(kFloatNanBits);
    return bit_cast<float>(code == 0 ? 1U << 22 : code << 23);
  }
};

// The dense types round to nearest even, overflow to Inf and keep NaN, as torch's casts do.
struct F16 {
  using Layout = Minifloat<5, 10, Specials::kIeee>;
  static constexpr int kBits = 16;

  MXMM_INLINE static float decode(uint32_t code) { return Layout::decode(code); }

  MXMM_INLINE static uint32_t encode(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    if ((bits & 0x7fffffffU) > kFloatInfBits) return Layout::kNanCode;
    const auto magnitude = bit_cast<float>(bits & 0x7fffffffU);
    return Layout::round_magnitude(magnitude < 65536.0F ? magnitude : 65536.0F) | bits >> 31 << 15;
  }
};

struct BF16 {
  static constexpr int kBits = 16;

  MXMM_INLINE static float decode(uint32_t code) { return bit_cast<float>(code << 16); }

  MXMM_INLINE static uint32_t encode(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    if ((bits & 0x7fffffffU) > kFloatInfBits) return 0x7fff;
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct F32 {
  static constexpr int kBits = 32;

  MXMM_INLINE static float decode(uint32_t code) { return bit_cast<float>(code); }
  MXMM_INLINE static uint32_t encode(float value) { return bit_cast<uint32_t>(value); }
};

// The scale type of a format that has no block scales.
struct NoScale {
  static constexpr int kBits = 0;
};

}  // namespace mxmm
