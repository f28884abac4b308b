// How scales and codes are chosen. Every step is one correctly rounded fp32 operation, with no
// product next to a sum for a compiler to fuse, so host and device give the same bytes.
//
//   demand = scale_demand(amax, g)     the greatest over a block's parts is the block's
//   scale  = scale_code(demand, recipe)
//   code   = element_code(x, divisor(scale, g))
#pragma once

#include <cfloat>
#include <cstdint>
#include <type_traits>

#include "formats/matrix.h"

namespace mxmm {

// The order gives the ids that ops take. kMse needs a block's values, and is in search.h.
enum class Recipe : uint8_t { kAmax, kFloor, kRceil, kEven, kMse };
constexpr int kRecipeCount = 5;

template <typename F>
constexpr bool kIsMx = std::is_same_v<typename F::Scale, E8M0>;

template <typename F>
constexpr bool kHasMinifloatScales = F::Scale::kBits == 8 && !kIsMx<F>;

template <typename F>
constexpr bool kCanSearch = F::Scale::kBits == 8;

// MX and fp32 block scales span fp32's range unaided; the other formats need a global scale.
template <typename F>
constexpr bool kComputesGlobalScale = kHasMinifloatScales<F> || (!F::kHasScales && !F::kDense);

MXMM_INLINE float quiet_nan() { return bit_cast<float>(kFloatNanBits); }

// Unlike fminf and fmaxf, these return `value` when it is NaN.
MXMM_INLINE float at_most(float value, float limit) { return value > limit ? limit : value; }
MXMM_INLINE float at_least(float value, float limit) { return value < limit ? limit : value; }

// As integers, magnitudes keep their order and put NaN above Inf, so a maximum loses neither.
MXMM_INLINE int32_t magnitude_bits(float value) { return bit_cast<int32_t>(value) & INT32_MAX; }
MXMM_INLINE bool is_finite(float value) {
  return magnitude_bits(value) < static_cast<int32_t>(kFloatInfBits);
}
MXMM_INLINE float larger_magnitude(float a, float b) {
  return bit_cast<float>(magnitude_bits(a) > magnitude_bits(b) ? magnitude_bits(a)
                                                               : magnitude_bits(b));
}

// What a value adds to the maximum behind a computed global scale.
MXMM_INLINE float finite_or_zero(float value) { return is_finite(value) ? value : 0; }

// The greatest code x block scale of a format that computes a global scale, else 0.
constexpr float global_range(Format format) {
  return visit(format, [](auto traits) {
    using F = decltype(traits);
    if constexpr (kHasMinifloatScales<F>) {
      return F::Element::kMax * F::Scale::kMax;
    } else if constexpr (kComputesGlobalScale<F>) {
      return F::Element::kMax;
    } else {
      return 0.0F;
    }
  });
}

// Monotonic in amax, so the greatest of the parts' global scales is the whole's.
MXMM_INLINE float global_scale_for(float finite_amax, float range) {
  return at_least(finite_amax / range, FLT_MIN);
}

// A global scale that cannot be divided by becomes NaN, and so does all that it scales.
MXMM_INLINE float usable_global(float global) {
  return global > 0 && is_finite(global) ? global : quiet_nan();
}

// What values up to `amax` ask of their block's scale: finite and non-negative, or NaN.
template <typename F>
MXMM_INLINE float scale_demand(float amax, float global) {
  if (!is_finite(amax)) return quiet_nan();
  if constexpr (kIsMx<F>) {
    return global == 1 ? amax : at_most(amax / global, FLT_MAX);
  } else {
    return at_most(amax / at_most(F::Element::kMax * global, FLT_MAX), FLT_MAX);
  }
}

template <typename Element>
MXMM_INLINE uint32_t mx_scale_code(float amax, Recipe recipe) {
  if (recipe == Recipe::kRceil) {
    const auto bits = bit_cast<uint32_t>(amax * (1 / Element::kMax));
    // Byte 0 is 2^-127, which lies among fp32's subnormals.
    return bits <= 1U << 22 ? 0 : (bits + 0x7fffff) >> 23;
  }
  const int32_t half_step = recipe == Recipe::kEven ? 1 << (22 - Element::kMantissaBits) : 0;
  const int32_t exponent = (bit_cast<int32_t>(amax) + half_step) >> 23;
  if (exponent == 255) return E8M0::kNanCode;  // amax was rounded up to Inf
  return exponent < Element::kMaxExponent ? 0 : exponent - Element::kMaxExponent;
}

// The stored bits of a block's scale, which is never zero.
template <typename F, typename Scale = typename F::Scale>
MXMM_INLINE uint32_t scale_code(float demand, Recipe recipe) {
  if constexpr (kIsMx<F>) {
    return is_finite(demand) ? mx_scale_code<typename F::Element>(demand, recipe) : Scale::kNanCode;
  } else if constexpr (kHasMinifloatScales<F>) {
    return is_finite(demand) ? Scale::encode(at_least(demand, Scale::decode(1))) : Scale::kNanCode;
  } else {
    return is_finite(demand) ? Scale::encode(at_least(demand, FLT_MIN)) : kFloatNanBits;
  }
}

// What a block's values are divided by: positive and finite, or NaN.
template <typename F, typename Scale = typename F::Scale>
MXMM_INLINE float divisor_for(uint32_t scale, float global) {
  return at_most(at_least(Scale::decode(scale) * global, FLT_TRUE_MIN), FLT_MAX);
}

// An element type without a NaN writes zeros under its block's NaN scale.
template <typename Element>
MXMM_INLINE uint32_t element_code(float value, float divisor) {
  constexpr uint32_t kNan = Element::kNanCode > Element::kMaxCode ? Element::kNanCode : 0;
  const uint32_t code = Element::encode(value / divisor);
  return is_finite(larger_magnitude(value, divisor)) ? code : kNan;
}

// Byte `index` of a packed row whose element i has the code `code_of(i)`.
template <typename Element, typename CodeOf>
MXMM_INLINE uint8_t packed_byte(int index, const CodeOf& code_of) {
  constexpr int kBits = Element::kBits;
  if constexpr (kBits == 8) {
    return code_of(index);
  } else {
    // Codes form a little-endian bit stream, in which every byte holds bits of exactly two.
    const int first = kBits == 4 ? 2 * index : index + index / 3;
    return (code_of(first) | code_of(first + 1) << kBits) >> (8 * index - kBits * first);
  }
}

template <typename F>
MXMM_INLINE void store_scale(const Matrix& out, int64_t batch, int64_t row, int64_t block,
                             uint32_t scale) {
  auto* scales =
      reinterpret_cast<Storage<F::Scale::kBits>*>(out.scales.row(batch, row / F::kBlockRows));
  scales[block] = scale;
}

}  // namespace mxmm
