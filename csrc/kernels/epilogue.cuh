// From an fp32 sum to the output: both global scales, alpha, the bias, c, and one rounding. The
// options are run-time values, so they cost no kernel instances. Packed outputs go on to
// packed_output.cuh.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/warp/unpack.cuh"
#include "plan/params.h"

namespace mxmm::cuda {

// Stays as raw bits until it is used, so that a kernel can load it early without waiting for it.
class DenseValue {
 public:
  DenseValue() = default;

  __device__ DenseValue(Format format, const uint8_t* at) {
    if (format == Format::kFp32) {
      bits_ = *reinterpret_cast<const uint32_t*>(at);
    } else {
      bits_ = *reinterpret_cast<const uint16_t*>(at);
    }
  }

  __device__ float value(Format format) const {
    return format == Format::kFp16 ? __half2float(__ushort_as_half(bits_))
                                   : __uint_as_float(format == Format::kBf16 ? bits_ << 16 : bits_);
  }

 private:
  uint32_t bits_ = 0;
};

// Zero where the matrix is absent.
__device__ __forceinline__ DenseValue element_of(const Matrix& matrix, int batch, int row,
                                                 int column) {
  const View& view = matrix.codes;
  if (view.data == nullptr) return {};
  return {matrix.format, view.row(batch, row) + column * view.column_stride};
}

__device__ __forceinline__ float with_c(const LinearParams& params, DenseValue c, float value) {
  return params.c.codes.data ? __fmaf_rn(params.beta, c.value(params.c.format), value) : value;
}

__device__ __forceinline__ float with_c(const LinearParams& params, int batch, int token,
                                        int column, float value) {
  return with_c(params, element_of(params.c, batch, token, column), value);
}

// `token_scale` includes alpha. A sum of zero takes its sign from where partial sums started and
// joined, and from the padding of K that a tile ran through. Adding +0 drops that sign, at no cost.
__device__ __forceinline__ float finish_sum(float sum, float row_scale, float token_scale,
                                            float bias) {
  return __fmaf_rn(__fmaf_rn(sum, row_scale, 0.0F), token_scale, bias);
}

// What the outputs of one weight row share.
class OutputColumn {
 public:
  OutputColumn() = default;

  __device__ OutputColumn(const LinearParams& params, int batch, int row)
      : scale_(params.w.global(batch, row)), bias_(element_of(params.bias, batch, 0, row)) {}

  __device__ float finish(const LinearParams& params, float sum, float token_scale) const {
    return finish_sum(sum, scale_, token_scale * params.alpha, bias_.value(params.bias.format));
  }

 private:
  float scale_ = 1.0F;
  DenseValue bias_;
};

__device__ __forceinline__ uint32_t narrow_pair(Format format, float low, float high) {
  return format == Format::kBf16 ? as_bits(__floats2bfloat162_rn(low, high))
                                 : as_bits(__floats2half2_rn(low, high));
}

__device__ __forceinline__ uint8_t* output_address(const Matrix& out, int batch, int token,
                                                   int row) {
  return out.codes.row(batch, token) + row * out.codes.column_stride;
}

__device__ __forceinline__ void store_output(Format format, uint8_t* to, float value) {
  if (format == Format::kFp32) {
    *reinterpret_cast<float*>(to) = value;
  } else {
    *reinterpret_cast<uint16_t*>(to) = narrow_pair(format, value, 0);
  }
}

}  // namespace mxmm::cuda
