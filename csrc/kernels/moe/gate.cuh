// The activation between an expert layer's products, as a job of pointwise.cu.
#pragma once

#include "formats/routes.h"
#include "kernels/quantize/codecs.cuh"

namespace mxmm::cuda {

template <typename Type>
constexpr int kVector = 128 / Type::kBits;
template <typename Type>
using Vector = Chunk<Type, kVector<Type>>;

struct GateJob {
  Matrix in;
  Gating kind;

  template <typename Type, bool Short>
  __device__ __forceinline__ Vector<Type> vector(uint32_t row, uint32_t chunk,
                                                 uint32_t chunks) const {
    constexpr int kCount = kVector<Type>;
    const auto* from = reinterpret_cast<const Vector<Type>*>(in.codes.row(0, row));
    const bool interleaved = kind == Gating::kGptOss;
    const Vector<Type> first = from[interleaved ? 2 * chunk : chunk];
    const Vector<Type> second = from[interleaved ? 2 * chunk + 1 : chunks + chunk];
    float values[kCount];
    if (interleaved) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        values[i / 2] = gated<Gating::kGptOss>(first[i], first[i + 1]);
        values[(kCount + i) / 2] = gated<Gating::kGptOss>(second[i], second[i + 1]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = gated<Gating::kSwiglu>(first[i], second[i]);
    }
    return Vector<Type>::of(values);
  }

  template <typename Type>
  __device__ __forceinline__ float scalar(uint32_t row, uint32_t column) const {
    return gated_at<Type>(in, kind, row, column);
  }
};

}  // namespace mxmm::cuda
