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
__global__ void __launch_bounds__(kTileThreads)
    dequantize_vectors(const Matrix in, const View out, const VectorTiling<Out> tiling) {
  constexpr int kChunk = VectorTiling<Out>::kChunk;
  constexpr int kSteps = VectorTiling<Out>::kSteps;
  using Codes = Chunk<typename F::Element, kChunk>;
  const Place place = tiling.place();
  if (place.column >= in.columns) return;
  const uint32_t index = place.column / kChunk;
  const uint32_t last_row = in.rows - 1;

  // Reading the last row again in place of those beyond it keeps the loads free of branches.
  Codes codes[kSteps];
  float scales[kSteps];
  float globals[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint32_t row = min(place.row(step), last_row);
    codes[step] = reinterpret_cast<const Codes*>(in.codes.row(place.batch, row))[index];
    scales[step] = block_scale<F>(in, place.batch, row, place.column);
    globals[step] = in.global(place.batch, row);
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (place.row(step) > last_row) return;
    Chunk<Out, kChunk>::store(out.row(place.batch, place.row(step)) + index * int64_t{16},
                              [&](int i) { return codes[step][i] * scales[step] * globals[step]; });
  }
}

// Any formats, strides and alignment.
__global__ void __launch_bounds__(kTileThreads)
    dequantize_scalars(const Matrix in, const Matrix out, const ScalarTiling tiling) {
  const Place place = tiling.place();
  if (place.column >= in.columns) return;
#pragma unroll 1
  for (int step = 0; step < ScalarTiling::kSteps && place.row(step) < in.rows; ++step) {
    const uint32_t row = place.row(step);
    const float scaled = visit(in.format, [&](auto traits) {
      return scaled_code<decltype(traits)>(in, place.batch, row, place.column);
    });
    visit(out.format, [&](auto traits) {
      using Out = typename decltype(traits)::Element;
      if constexpr (decltype(traits)::kDense) {
        reinterpret_cast<Storage<Out::kBits>*>(out.codes.row(place.batch, row))[place.column] =
            Out::encode(scaled * in.global(place.batch, row));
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
        has_vector_rows(out, kChunk, 16)) {
      const VectorTiling<Out> tiling(in, 1, kTileThreads);
      launch<dequantize_vectors<F, Out>>(queue, tiling.grid(in), in, out.codes, tiling);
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
  const ScalarTiling tiling(in, 1, kTileThreads);
  launch<dequantize_scalars>(queue, tiling.grid(in), in, out, tiling);
}

}  // namespace mxmm::cuda
