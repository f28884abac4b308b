// The end of the epilogue for a packed output: a block's scale and codes from its fp32 values, with
// the bytes that quantize would give. The lanes that hold a block are neighbours, and call
// together.
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/quantize/chunks.cuh"

namespace mxmm::cuda {

// Works out and stores the scale of the block whose greatest magnitude is `amax`. Returns what its
// values are divided by.
__device__ __forceinline__ float scale_block(const Matrix& out, int batch, int token, int column,
                                             float amax, float global) {
  const auto scale_as = [&](auto format) {
    using F = decltype(format);
    using Scale = Native<typename F::Scale>;
    const uint32_t scale = scale_code<F, Scale>(scale_demand<F>(amax, global), Recipe::kEven);
    if (column % F::kBlock == 0) store_scale<F>(out, batch, token, column / F::kBlock, scale);
    return divisor_for<F, Scale>(scale, global);
  };
  if (out.format == Format::kNvfp4) return scale_as(Nvfp4{});
  return out.format == Format::kMxfp4 ? scale_as(Mxfp4{}) : scale_as(Mxfp8{});
}

// Each lane holds one output. `global` is the output's global scale for this token.
__device__ __forceinline__ void pack_output(const Matrix& out, int batch, int token, int column,
                                            float value, float global) {
  const uint32_t lanes = out.format == Format::kNvfp4 ? 0xffffU << (threadIdx.x & 16) : kWholeWarp;
  const float amax = __uint_as_float(__reduce_max_sync(lanes, magnitude_bits(value)));
  const float divisor = scale_block(out, batch, token, column, amax, usable_global(global));
  uint8_t* row = out.codes.row(batch, token);
  if (out.format == Format::kMxfp8) {
    row[column] = element_code<E4M3>(value, divisor);
  } else {
    const uint32_t code = element_code<E2M1>(value, divisor);
    const uint32_t next = __shfl_xor_sync(lanes, code, 1);
    if (column % 2 == 0) row[column / 2] = code | next << 4;
  }
}

constexpr int kOutputRun = 16;
using OutputRun = Chunk<F32, kOutputRun>;

// Each lane holds a run of outputs, and the whole warp calls.
__device__ __forceinline__ void pack_outputs(const Matrix& out, int batch, int token, int column,
                                             bool is_live, OutputRun run, float global) {
  float amax = chunk_amax(run);
  const float neighbours = __shfl_xor_sync(kWholeWarp, amax, 1);
  if (!is_live) return;
  if (out.format != Format::kNvfp4) amax = larger_magnitude(amax, neighbours);
  float divisor = scale_block(out, batch, token, column, amax, usable_global(global));
  // A value that isn't finite has made its block's scale NaN.
  const bool is_nan = !is_finite(divisor);
  if (!divides_by_reciprocal(amax, divisor)) {
    // Moving both by a power of two keeps each quotient, and those above 1024 saturate anyway.
    const float factor = divisor < 0x1p-60F ? 0x1p90F : divisor > 0x1p60F ? 0x1p-90F : 1;
    divisor *= factor;
#pragma unroll
    for (uint32_t& word : run.words) {
      const float limit = 1024 * divisor;
      word = __float_as_uint(fminf(fmaxf(__uint_as_float(word) * factor, -limit), limit));
    }
  }
  const float reciprocal = __frcp_rn(divisor);
  const auto store_as = [&](auto element) {
    using Element = decltype(element);
    auto codes = vector_encode<Element>(run, divisor, reciprocal, false);
#pragma unroll
    for (uint32_t& word : codes.words) {
      if (is_nan) word = element_code<Element>(quiet_nan(), 1) * 0x01010101U;
    }
    reinterpret_cast<decltype(codes)*>(out.codes.row(batch, token))[column / kOutputRun] = codes;
  };
  if (out.format == Format::kMxfp8) {
    store_as(E4M3{});
  } else {
    store_as(E2M1{});
  }
}

// An output with every option, for kernels that hold one in each lane.
__device__ __forceinline__ void write_output(const LinearParams& params, int batch, int token,
                                             int column, float value, float global) {
  value = with_c(params, batch, token, column, value);
  if (is_packed_output(params.out.format)) {
    pack_output(params.out, batch, token, column, value, global);
  } else {
    store_output(params.out.format, output_address(params.out, batch, token, column), value);
  }
}

}  // namespace mxmm::cuda
