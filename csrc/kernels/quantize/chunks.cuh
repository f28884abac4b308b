// What the conversion kernels do with a Chunk: read it, find its greatest magnitude, encode it.
#pragma once

#include "formats/recipes.h"
#include "kernels/quantize/codecs.cuh"
#include "kernels/quantize/tiling.cuh"

namespace mxmm::cuda {

// The first `count` dense values from `from` on, one at a time, and then zeros.
template <typename In, int Count>
__device__ __forceinline__ Chunk<In, Count> gather(const uint8_t* from, int64_t stride, int count) {
  Chunk<In, Count> chunk{};
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const uint32_t bits =
        i < count ? *reinterpret_cast<const Storage<In::kBits>*>(from + i * stride) : 0;
    chunk.words[i / kPerWord<In>] |= bits << i % kPerWord<In> * In::kBits;
  }
  return chunk;
}

// Inf or NaN if a value is.
template <typename In, int Count>
__device__ __forceinline__ float chunk_amax(const Chunk<In, Count>& values) {
  if constexpr (In::kBits == 16) {
    auto amax = __habs2(as_pair<Pair<In>>(values.words[0]));
#pragma unroll
    for (int i = 1; i < Count / 2; ++i) {
      amax = __hmax2_nan(amax, __habs2(as_pair<Pair<In>>(values.words[i])));
    }
    return __low2float(__hmax2_nan(amax, __lowhigh2highlow(amax)));
  } else {
    float amax = 0;
#pragma unroll
    for (int i = 0; i < Count; ++i) amax = ptx::max_or_nan(amax, fabsf(values[i]));
    return amax;
  }
}

__device__ __forceinline__ float warp_max(float value) {
  return bit_cast<float>(__reduce_max_sync(kWholeWarp, magnitude_bits(value)));
}

// With r the correctly rounded 1/d, one correction of x r by its exact residual gives the correctly
// rounded x/d (Markstein's theorem), so long as nothing overflows or underflows. Within these
// bounds only quotients that encode as zero can underflow.
__device__ __forceinline__ bool divides_by_reciprocal(float amax, float divisor) {
  return amax <= 0x1p60F && divisor >= 0x1p-60F && divisor <= 0x1p60F;
}

// Zeros get the least scale there is, but any divisor gives them the same codes.
__device__ __forceinline__ float tamed(float amax, float divisor) {
  return amax == 0 && divisor > 0 ? 1 : divisor;
}

template <typename Element, typename In, int Count>
__device__ __forceinline__ Chunk<Element, Count> vector_encode(const Chunk<In, Count>& values,
                                                               float divisor, float reciprocal,
                                                               bool is_power_of_two) {
  float quotients[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) quotients[i] = __fmul_rn(values[i], reciprocal);
  if (!is_power_of_two) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      // Of the two ways to sign the residual, this one keeps the sign of a zero.
      quotients[i] = fmaf(-fmaf(quotients[i], divisor, -values[i]), reciprocal, quotients[i]);
    }
  }
  return Chunk<Element, Count>::of(quotients);
}

}  // namespace mxmm::cuda
