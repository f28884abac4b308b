// The end of the epilogue for a packed output: a block's scale and codes from its fp32 values, with
// the bytes that quantize would give. The lanes that hold a block are neighbours, and call
// together.
#pragma once

#include <algorithm>

#include "kernels/epilogue.cuh"
#include "kernels/quantize/chunks.cuh"
#include "ptx/shared.cuh"

namespace mxmm::cuda {

// A row of NVFP4 may end after a lane's first run.
__device__ __forceinline__ bool has_run(const Matrix& out, uint32_t column, int run) {
  return run == 0 || column + run * Nvfp4::kBlock < out.columns;
}

// Works out and stores the scales of the blocks that hold Runs runs of 16 from `column` on, given
// those blocks' greatest magnitudes. Each run gets what its values are divided by.
template <int Runs>
__device__ __forceinline__ void scale_blocks(const Matrix& out, int batch, int token,
                                             uint32_t column, const float (&amax)[Runs],
                                             float global, float (&divisors)[Runs]) {
  uint8_t* row = out.scales.row(batch, token);
  const auto scale_as = [&](auto format) {
    using F = decltype(format);
    using Scale = Native<typename F::Scale>;
#pragma unroll
    for (int r = 0; r < Runs; ++r) {
      if (r * Nvfp4::kBlock % F::kBlock != 0) {
        divisors[r] = divisors[0];
        continue;
      }
      const uint32_t scale = scale_code<F, Scale>(scale_demand<F>(amax[r], global), Recipe::kEven);
      if (Runs > 1 ? has_run(out, column, r) : column % F::kBlock == 0)
        row[column / F::kBlock + r] = scale;
      divisors[r] = divisor_for<F, Scale>(scale, global);
    }
  };
  if (out.format == Format::kNvfp4) {
    scale_as(Nvfp4{});
  } else if (out.format == Format::kMxfp4) {
    scale_as(Mxfp4{});
  } else {
    scale_as(Mxfp8{});
  }
}

// Each lane holds one output. `global` is the output's global scale for this token.
__device__ __forceinline__ void pack_output(const Matrix& out, int batch, int token, int column,
                                            float value, float global) {
  const uint32_t lanes = out.format == Format::kNvfp4 ? 0xffffU << (threadIdx.x & 16) : kWholeWarp;
  const float amax = __uint_as_float(__reduce_max_sync(lanes, magnitude_bits(value)));
  float divisor[1];
  scale_blocks<1>(out, batch, token, column, {amax}, usable_global(global), divisor);
  uint8_t* row = out.codes.row(batch, token);
  if (out.format == Format::kMxfp8) {
    row[column] = element_code<E4M3>(value, divisor[0]);
  } else {
    const uint32_t code = element_code<E2M1>(value, divisor[0]);
    const uint32_t next = __shfl_xor_sync(lanes, code, 1);
    if (column % 2 == 0) row[column / 2] = code | next << 4;
  }
}

// Moving values and their divisor by one power of two keeps each quotient, and brings them into the
// range of divides_by_reciprocal. Quotients above 1024 saturate anyway.
template <int Count>
__device__ __forceinline__ void rescale(Chunk<F32, Count>& values, float& divisor) {
  const float factor = divisor < 0x1p-60F ? 0x1p90F : divisor > 0x1p60F ? 0x1p-90F : 1;
  divisor *= factor;
  const float limit = 1024 * divisor;
#pragma unroll
  for (uint32_t& word : values.words) {
    word = __float_as_uint(fminf(fmaxf(__uint_as_float(word) * factor, -limit), limit));
  }
}

// Each lane holds Count outputs from `column` on, and the whole warp calls. `address_of(i)` is
// where outputs i to i + 3 lie in shared memory.
template <int Count, typename AddressOf>
__device__ __forceinline__ void pack_outputs(const Matrix& out, int batch, int token, int column,
                                             bool is_live, float global,
                                             const AddressOf& address_of) {
  constexpr int kRun = std::min(Count, Nvfp4::kBlock);
  constexpr int kRuns = Count / kRun;
  const bool is_mx = out.format != Format::kNvfp4;
  Chunk<F32, kRun> runs[kRuns];
  float amax[kRuns];
#pragma unroll
  for (int i = 0; i < Count; i += 4) {
    *reinterpret_cast<uint4*>(&runs[i / kRun].words[i % kRun]) =
        ptx::load_shared<uint4>(address_of(i));
  }
#pragma unroll
  for (int r = 0; r < kRuns; ++r) amax[r] = chunk_amax(runs[r]);
#pragma unroll
  for (int span = Count; span < Mxfp4::kBlock; span *= 2) {
    const float other = __shfl_xor_sync(kWholeWarp, amax[0], span / Count);
    if (is_mx || span < Nvfp4::kBlock) amax[0] = larger_magnitude(amax[0], other);
  }
  if (!is_live) return;
  if (kRuns > 1 && is_mx) amax[0] = amax[kRuns - 1] = larger_magnitude(amax[0], amax[kRuns - 1]);

  float divisors[kRuns];
  scale_blocks(out, batch, token, column, amax, usable_global(global), divisors);
  bool is_nan[kRuns];  // a value that isn't finite has made its block's scale NaN
  float reciprocals[kRuns];
#pragma unroll
  for (int r = 0; r < kRuns; ++r) {
    is_nan[r] = !is_finite(divisors[r]);
    if (!divides_by_reciprocal(amax[r], divisors[r])) rescale(runs[r], divisors[r]);
    reciprocals[r] = __frcp_rn(divisors[r]);
  }
  const auto store_as = [&](auto element) {
    using Element = decltype(element);
    using Codes = Chunk<Element, kRun>;
    Codes* to = reinterpret_cast<Codes*>(out.codes.row(batch, token)) +
                static_cast<uint32_t>(column) / kRun;
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      Codes codes = vector_encode<Element>(runs[r], divisors[r], reciprocals[r], false);
#pragma unroll
      for (uint32_t& word : codes.words) {
        if (is_nan[r]) word = element_code<Element>(quiet_nan(), 1) * 0x01010101U;
      }
      if (has_run(out, column, r)) to[r] = codes;
    }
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
