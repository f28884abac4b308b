// The mse recipe: of the scales near the usual one, a block gets the one with the least squared
// error. As in recipes.h every operation is rounded on its own, and the sum has one order, so host
// and device choose alike.
#pragma once

#include "formats/recipes.h"

// A loop over a block. The device needs it unrolled, to keep arrays in registers. GCC would unroll
// a short one before it tries to vectorise it, and then fail to.
#ifdef __CUDACC__
#define MXMM_OVER_BLOCK _Pragma("unroll")
#else
#define MXMM_OVER_BLOCK _Pragma("GCC unroll 4")
#endif

namespace mxmm {

// The codes that are tried, around amax's e4m3 scale or floor's e8m0 scale. No other power of two
// can do better than these three.
template <typename F>
constexpr int kTriedBelow = kIsMx<F> ? 1 : 3;
template <typename F>
constexpr int kTriedAbove = kIsMx<F> ? 1 : 7;

// A product that nvcc cannot fuse with a sum. The host compiler is told never to.
MXMM_INLINE float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// The value of the code that a magnitude gets, by the adder's rounding as in round_magnitude. One
// so large that this overflows to NaN saturates too.
template <typename Element>
MXMM_INLINE float nearest_value(float magnitude) {
  const auto binade = bit_cast<float>(bit_cast<uint32_t>(magnitude) & kFloatInfBits);
  const float least = power_of_two(24 - Element::kBias - Element::kMantissaBits);
  const float magic =
      at_least(rounded_product(binade, power_of_two(23 - Element::kMantissaBits)), least);
  const float rounded = (magnitude + magic) - magic;
  return rounded < Element::kMax ? rounded : Element::kMax;
}

// A power of two that brings `amax` near enough to 1 for squares to neither overflow nor vanish.
MXMM_INLINE float normaliser_for(float amax) {
  const int exponent = 127 - (bit_cast<int32_t>(amax) >> 23);
  return power_of_two(exponent < -100 ? -100 : exponent > 100 ? 100 : exponent);
}

// Adds the upper half of the terms to the lower, until one is left.
template <int Count>
MXMM_INLINE float folded_sum(const float (&terms)[Count]) {
  if constexpr (Count == 1) {
    return terms[0];
  } else {
    float sums[Count / 2];
    MXMM_OVER_BLOCK
    for (int i = 0; i < Count / 2; ++i) sums[i] = terms[i] + terms[i + Count / 2];
    return folded_sum(sums);
  }
}

// The stored bits of the scale of the block at `values`, whose greatest magnitude is `amax`. Ties
// go to the default recipe's scale, and else to the smaller.
template <typename F, typename Scale = typename F::Scale>
MXMM_INLINE uint32_t searched_scale_code(const float* values, float amax, float global) {
  using Element = typename F::Element;
  const float demand = scale_demand<F>(amax, global);
  if (!is_finite(demand)) return Scale::kNanCode;
  const int centre = scale_code<F, Scale>(demand, kIsMx<F> ? Recipe::kFloor : Recipe::kAmax);
  const int usual = scale_code<F, Scale>(demand, kIsMx<F> ? Recipe::kEven : Recipe::kAmax);
  constexpr int kLeast = kIsMx<F> ? 0 : 1;

  const float normaliser = normaliser_for(amax);
  float magnitudes[F::kBlock];
  MXMM_OVER_BLOCK
  for (int i = 0; i < F::kBlock; ++i) {
    magnitudes[i] = rounded_product(bit_cast<float>(magnitude_bits(values[i])), normaliser);
  }

  int best = centre;
  auto least_error = bit_cast<float>(kFloatInfBits);
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int code = centre - kTriedBelow<F>; code <= centre + kTriedAbove<F>; ++code) {
    if (code < kLeast || code >= static_cast<int>(Scale::kNanCode)) continue;
    const float scale = Scale::decode(code);
    const float divisor = divisor_for<F, Scale>(code, global);
    if (!is_finite(nearest_value<Element>(amax / divisor) * scale * global)) continue;
    // Codes come from the divisor, which may be a coarse subnormal, but decode by the true product.
    const float reciprocal = 1 / (divisor * normaliser);
    const float step = scale * (global * normaliser);
    float squares[F::kBlock];
    MXMM_OVER_BLOCK
    for (int i = 0; i < F::kBlock; ++i) {
      const float nearest = nearest_value<Element>(rounded_product(magnitudes[i], reciprocal));
      const float difference = magnitudes[i] - rounded_product(nearest, step);
      squares[i] = rounded_product(difference, difference);
    }
    const float error = folded_sum(squares);
    if (error < least_error || (error == least_error && code == usual)) {
      least_error = error;
      best = code;
    }
  }
  return best;
}

}  // namespace mxmm
