// From an fp32 sum to the output: both global scales, the bias, and one rounding. The options are
// run-time values, so they cost no kernel instances.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/warp/unpack.cuh"
#include "plan/params.h"

namespace mxmm::cuda {

// What the outputs of one weight row share. The bias stays as raw bits until it is used, so that a
// kernel can load this early without waiting for it.
class OutputColumn {
 public:
  OutputColumn() = default;

  __device__ OutputColumn(const LinearParams& params, int batch, int row)
      : scale_(params.w.global(batch, row)) {
    const View& bias = params.bias.codes;
    if (bias.data == nullptr) return;
    const uint8_t* at = bias.data + row * bias.column_stride;
    if (params.bias.format == Format::kFp32) {
      bias_ = *reinterpret_cast<const uint32_t*>(at);
    } else {
      bias_ = *reinterpret_cast<const uint16_t*>(at);
    }
  }

  __device__ float finish(const LinearParams& params, float sum, float token_scale) const {
    const Format format = params.bias.format;
    const float bias = format == Format::kFp16
                           ? __half2float(__ushort_as_half(bias_))
                           : __uint_as_float(format == Format::kBf16 ? bias_ << 16 : bias_);
    return __fmaf_rn(sum * scale_, token_scale, bias);
  }

 private:
  float scale_ = 1.0F;
  uint32_t bias_ = 0;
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
