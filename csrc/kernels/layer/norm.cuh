// The norm of a row by a block of kNormThreads. Every kernel that normalises does it with these, so
// all add the squares in one order and give the same bits: thread t takes vectors t, t + 256, ...,
// the lanes of a warp are joined in a butterfly, and the warps in turn.
#pragma once

#include "formats/norm.h"
#include "kernels/layer/vector.cuh"
#include "plan/fusion.h"
#include "ptx/copy.cuh"
#include "ptx/shared.cuh"

namespace mxmm::cuda {

// `partials` is kNormPartialsBytes of shared memory.
__device__ __forceinline__ void post_squares(float squares, uint32_t partials) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    squares += __shfl_xor_sync(~0U, squares, distance);
  }
  if (threadIdx.x % 32 == 0) ptx::store_shared(partials + threadIdx.x / 32 * 4, squares);
}

// What the row is multiplied by, once the block has met after post_squares.
__device__ __forceinline__ float norm_factor(const Norm& norm, uint32_t partials) {
  static_assert(kNormPartialsBytes == 2 * sizeof(float4));
  const auto a = ptx::load_shared<float4>(partials);
  const auto b = ptx::load_shared<float4>(partials + sizeof(float4));
  const float squares = (a.x + a.y + (a.z + a.w)) + (b.x + b.y + (b.z + b.w));
  const auto columns = static_cast<float>(static_cast<int>(norm.weight.columns));
  return rsqrtf(__fadd_rn(__fdividef(squares, columns), norm.eps));
}

// For rows and a weight in shared memory; see Norm::comes_in_chunks. A thread reads only the
// vectors that are its own, so it need only wait for its own copies. `at(i)` is where a row has
// vector i.
template <typename Type>
class SharedNorm {
 public:
  __device__ SharedNorm(const Norm& norm, uint32_t weights)
      : norm_(norm),
        weights_(weights),
        vectors_(static_cast<uint32_t>(norm.weight.columns) / kVector<Type>) {}

  __device__ uint32_t vectors() const { return vectors_; }

  // The weight is the one input that no recent kernel has touched. This may precede the wait.
  __device__ void warm_l2() const {
    const uint32_t at = threadIdx.x * 128;
    if (at < norm_.weight_bytes()) ptx::prefetch_line(norm_.weight.codes.data + at);
  }

  __device__ void copy_weight() const {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < vectors_; i += kNormThreads) {
      const uint32_t at = i * (is_wide() ? 2 : 1) * kChunkBytes;
      const uint8_t* from = norm_.weight.codes.data + at;
      ptx::copy_async(weights_ + at, from, true, false);
      ptx::copy_async(weights_ + at + kChunkBytes, from + kChunkBytes, is_wide(), false);
    }
  }

  template <typename At>
  __device__ void post(const At& at, uint32_t partials) const {
    float squares = 0;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < vectors_; i += kNormThreads) {
      const auto values = ptx::load_shared<Vector<Type>>(at(i));
#pragma unroll
      for (int j = 0; j < kVector<Type>; ++j) squares = fmaf(values[j], values[j], squares);
    }
    post_squares(squares, partials);
  }

  // Calls `store(i, vector)` with the thread's results, once the block has met after post().
  template <typename At, typename Store>
  __device__ void scale(const At& at, uint32_t partials, const Store& store) const {
    const float factor = norm_factor(norm_, partials);
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < vectors_; i += kNormThreads) {
      const auto row = ptx::load_shared<Vector<Type>>(at(i));
      float values[kVector<Type>];
      load_weights(i, values);
#pragma unroll
      for (int j = 0; j < kVector<Type>; ++j) values[j] *= row[j] * factor;
      store(i, Vector<Type>::of(values));
    }
  }

 private:
  __device__ bool is_wide() const {
    return Type::kBits == 16 && norm_.weight.format == Format::kFp32;
  }

  __device__ void load_weights(uint32_t i, float (&values)[kVector<Type>]) const {
    if (is_wide()) {
#pragma unroll
      for (int j = 0; j < kVector<Type>; j += 4) {
        const auto four = ptx::load_shared<float4>(weights_ + (i * kVector<Type> + j) * 4);
        values[j] = four.x, values[j + 1] = four.y, values[j + 2] = four.z, values[j + 3] = four.w;
      }
    } else {
      const auto all = ptx::load_shared<Vector<Type>>(weights_ + i * kChunkBytes);
#pragma unroll
      for (int j = 0; j < kVector<Type>; ++j) values[j] = all[j];
    }
  }

  const Norm& norm_;
  uint32_t weights_;
  uint32_t vectors_;
};

}  // namespace mxmm::cuda
