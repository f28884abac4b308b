// Expands packed matrices. Writes outweigh reads, so a chunk is 16 bytes of output and a warp's
// stores are contiguous.
#include "kernels/quantize/dequantize.h"

#include "kernels/quantize/codecs.cuh"
#include "kernels/quantize/tiling.cuh"

namespace mxmm::cuda {
namespace {

template <typename Out>
using VectorTiling = Tiling<128 / Out::kBits, 4>;
using ScalarTiling = Tiling<1, 8>;

template <typename F, typename Out>
__global__ void __launch_bounds__(VectorTiling<Out>::kThreads)
    dequantize_vectors(const Matrix in, const View out, const VectorTiling<Out> tiling) {
  constexpr int kChunk = VectorTiling<Out>::kChunk;
  constexpr int kSteps = VectorTiling<Out>::kSteps;
  using Codes = Chunk<typename F::Element, kChunk>;
  using Values = Chunk<Out, kChunk>;
  const Place place = tiling.place();
  if (!place.has(0)) return;
  const auto* codes_row = reinterpret_cast<const Codes*>(in.codes.row(place.batch, place.row));
  const uint8_t* scales_row = in.scales.row(place.batch, place.row / F::kBlockRows);
  auto* values_row = reinterpret_cast<Values*>(out.row(place.batch, place.row));

  // Nothing is decoded until every load is on its way.
  const float global = in.global(place.batch, place.row);
  Codes codes[kSteps] = {};
  uint32_t scales[kSteps] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (!place.has(step)) continue;
    codes[step] = codes_row[place.chunk(step)];
    if constexpr (F::kHasScales) {
      scales[step] = reinterpret_cast<const Storage<F::Scale::kBits>*>(
          scales_row)[place.chunk(step) / (F::kBlock / kChunk)];
    }
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    float scale = 1;
    if constexpr (F::kHasScales) scale = Native<typename F::Scale>::decode(scales[step]);
    float values[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = codes[step][i] * scale * global;
    if (place.has(step)) values_row[place.chunk(step)] = Values::of(values);
  }
}

// Any formats, strides and alignment.
__global__ void __launch_bounds__(ScalarTiling::kThreads)
    dequantize_scalars(const Matrix in, const Matrix out, const ScalarTiling tiling) {
  const Place place = tiling.place();
#pragma unroll 1
  for (int step = 0; step < ScalarTiling::kSteps && place.has(step); ++step) {
    const uint32_t column = place.chunk(step);
    const float scaled = visit(in.format, [&](auto traits) {
      return scaled_code<decltype(traits)>(in, place.batch, place.row, column);
    });
    visit(out.format, [&](auto traits) {
      using Out = typename decltype(traits)::Element;
      if constexpr (decltype(traits)::kDense) {
        reinterpret_cast<Storage<Out::kBits>*>(out.codes.row(place.batch, place.row))[column] =
            Out::encode(scaled * in.global(place.batch, place.row));
      }
    });
  }
}

// Returns false, having launched nothing, unless the operands suit the vector kernel.
template <typename F, typename OutFormat>
bool launch_vectors(const Queue& queue, const Matrix& in, const Matrix& out) {
  if constexpr (!F::kDense && OutFormat::kDense) {
    using Out = typename OutFormat::Element;
    constexpr int kChunk = VectorTiling<Out>::kChunk;
    if (has_vector_rows(in, kChunk, kChunk * F::Element::kBits / 8) &&
        has_vector_rows(out, kChunk, 16) && in.scales.column_stride == F::Scale::kBits / 8) {
      const VectorTiling<Out> tiling(in);
      launch<dequantize_vectors<F, Out>>(queue, tiling.grid(), in, out.codes, tiling);
      return true;
    }
  }
  return false;
}

}  // namespace

void dequantize(const Queue& queue, const Matrix& in, const Matrix& out) {
  if (in.batches == 0 || in.rows == 0 || in.columns == 0) return;
  const bool launched = visit(in.format, [&](auto from) {
    return visit(out.format, [&](auto to) {
      return launch_vectors<decltype(from), decltype(to)>(queue, in, out);
    });
  });
  if (launched) return;
  const ScalarTiling tiling(in);
  launch<dequantize_scalars>(queue, tiling.grid(), in, out, tiling);
}

}  // namespace mxmm::cuda
