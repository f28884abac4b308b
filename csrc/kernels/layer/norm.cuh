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

// For a row and a weight in shared memory; see Norm::comes_in_chunks. A thread reads only the
// vectors that are its own, so it need only wait for its own copies.
template <typename Type>
class SharedNorm {
  static constexpr uint32_t kTurnBytes = kNormThreads * kChunkBytes;

 public:
  // `own` is the place of the thread's first vector. Its others follow at intervals of kTurnBytes.
  __device__ SharedNorm(const Norm& norm, uint32_t own, uint32_t weights)
      : norm_(norm),
        row_(own - first()),
        weights_(weights),
        bytes_(static_cast<uint32_t>(norm.weight.columns) * (Type::kBits / 8)) {}

  // The weight is the one input that no recent kernel has touched. This may precede the wait.
  __device__ void warm_l2() const {
    const uint32_t at = threadIdx.x * 128;
    if (at < norm_.weight_bytes()) ptx::prefetch_line(norm_.weight.codes.data + at);
  }

  // Zeros follow it, up to `padded_bytes`.
  __device__ void copy_row(const uint8_t* from, uint32_t padded_bytes) const {
#pragma unroll 1
    for (uint32_t at = first(); at < padded_bytes; at += kTurnBytes) {
      ptx::copy_async(row_ + at, from + at, true, at >= bytes_);
    }
  }

  __device__ void copy_weight() const {
#pragma unroll 1
    for (uint32_t own = first(); own < bytes_; own += kTurnBytes) {
      const uint32_t at = is_wide() ? 2 * own : own;
      const uint8_t* from = norm_.weight.codes.data + at;
      ptx::copy_async(weights_ + at, from, true, false);
      ptx::copy_async(weights_ + at + kChunkBytes, from + kChunkBytes, is_wide(), false);
    }
  }

  __device__ void post(uint32_t partials) const {
    float squares = 0;
#pragma unroll 1
    for (uint32_t at = first(); at < bytes_; at += kTurnBytes) {
      const auto values = ptx::load_shared<Vector<Type>>(row_ + at);
#pragma unroll
      for (int j = 0; j < kVector<Type>; ++j) squares = fmaf(values[j], values[j], squares);
    }
    post_squares(squares, partials);
  }

  // Calls `store(byte, vector)` with the thread's results, once the block has met after post().
  template <typename Store>
  __device__ void scale(uint32_t partials, const Store& store) const {
    const float factor = norm_factor(norm_, partials);
#pragma unroll 1
    for (uint32_t at = first(); at < bytes_; at += kTurnBytes) {
      const auto row = ptx::load_shared<Vector<Type>>(row_ + at);
      float values[kVector<Type>];
      load_weights(at, values);
#pragma unroll
      for (int j = 0; j < kVector<Type>; ++j) values[j] *= row[j] * factor;
      store(at, Vector<Type>::of(values));
    }
  }

  __device__ void scale_in_place(uint32_t partials) const {
    scale(partials,
          [&](uint32_t at, const Vector<Type>& values) { ptx::store_shared(row_ + at, values); });
  }

 private:
  __device__ static uint32_t first() { return threadIdx.x * kChunkBytes; }
  __device__ bool is_wide() const {
    return Type::kBits == 16 && norm_.weight.format == Format::kFp32;
  }

  __device__ void load_weights(uint32_t at, float (&values)[kVector<Type>]) const {
    if (is_wide()) {
#pragma unroll
      for (int j = 0; j < kVector<Type>; j += 4) {
        const auto four = ptx::load_shared<float4>(weights_ + 2 * at + 4 * j);
        values[j] = four.x, values[j + 1] = four.y, values[j + 2] = four.z, values[j + 3] = four.w;
      }
    } else {
      const auto all = ptx::load_shared<Vector<Type>>(weights_ + at);
#pragma unroll
      for (int j = 0; j < kVector<Type>; ++j) values[j] = all[j];
    }
  }

  const Norm& norm_;
  uint32_t row_;
  uint32_t weights_;
  uint32_t bytes_;
};

}  // namespace mxmm::cuda
