// The activation between a layer's products, as a job of pointwise.cu.
#pragma once

#include "formats/activation.h"
#include "kernels/layer/vector.cuh"

namespace mxmm::cuda {

struct ActivationJob {
  Matrix in;
  Activation activation;

  template <typename Type, bool Short>
  __device__ __forceinline__ Vector<Type> vector(uint32_t row, uint32_t chunk,
                                                 uint32_t chunks) const {
    constexpr int kCount = kVector<Type>;
    const auto* from = reinterpret_cast<const Vector<Type>*>(in.codes.row(0, row));
    const bool alternate = activation.gates == Gates::kEven;
    Vector<Type> gates = from[alternate ? 2 * chunk : chunk];
    Vector<Type> ups;
    if (activation.gates == Gates::kAll) {
#pragma unroll
      for (uint32_t& word : ups.words) word = Type::encode(1) * (kCount == 8 ? 0x10001U : 1U);
    } else {
      ups = from[alternate ? 2 * chunk + 1 : chunks + chunk];
    }
    if (alternate) separate(gates, ups);
    return activation.visit([&](auto function) {
      float values[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        values[i] = activation.of<decltype(function)::value>(gates[i], ups[i]);
      return Vector<Type>::of(values);
    });
  }

  template <typename Type>
  __device__ __forceinline__ float scalar(uint32_t row, uint32_t column) const {
    return activation.at<Type>(in, row, column);
  }

 private:
  // Of two consecutive vectors, the first gets the even values and the second the odd ones.
  template <typename Type, int Count>
  __device__ static void separate(Chunk<Type, Count>& first, Chunk<Type, Count>& second) {
    const Chunk<Type, Count> both[2] = {first, second};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t low = both[i / 2].words[i % 2 * 2];
      const uint32_t high = both[i / 2].words[i % 2 * 2 + 1];
      first.words[i] = Type::kBits == 16 ? __byte_perm(low, high, 0x5410) : low;
      second.words[i] = Type::kBits == 16 ? __byte_perm(low, high, 0x7632) : high;
    }
  }
};

}  // namespace mxmm::cuda
