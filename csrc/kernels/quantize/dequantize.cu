// Expands packed matrices. Writes outweigh reads, so a chunk is 16 bytes of output and a warp's
// stores are contiguous.
#include "kernels/quantize/dequantize.h"

#include "kernels/quantize/codes.cuh"
#include "kernels/quantize/tiling.cuh"
#include "ptx/grid.cuh"

namespace mxmm::cuda {
namespace {

template <typename Out>
using VectorTiling = Tiling<128 / Out::kBits, 4>;
// For a few rows ahead of a matmul, where only latency counts.
using ShortTiling = Tiling<8, 1, 128>;
using ScalarTiling = Tiling<1, 8>;

template <typename F, typename Out, typename Tiles>
__device__ __forceinline__ void expand(const Matrix& in, const View& out, const Tiles& tiling) {
  constexpr int kChunk = Tiles::kChunk;
  constexpr int kSteps = Tiles::kSteps;
  using Values = Chunk<Out, kChunk>;
  const Place place = tiling.place();
  const uint8_t* codes_row = in.codes.row(place.batch, place.row);
  const uint8_t* scales_row = in.scales.row(place.batch, place.row / F::kBlockRows);
  auto* values_row = reinterpret_cast<Values*>(out.row(place.batch, place.row));
  ptx::release_successor();
  ptx::wait_for_predecessor();
  if (!place.has(0)) return;

  // Nothing is decoded until every load is on its way.
  const float global = in.global(place.batch, place.row);
  Codes<typename F::Element, kChunk> codes[kSteps] = {};
  uint32_t scales[kSteps] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (!place.has(step)) continue;
    codes[step].load(codes_row, place.chunk(step));
    if constexpr (F::kHasScales) {
      const uint32_t block = place.chunk(step) / (F::kBlock / kChunk);
      scales[step] = *reinterpret_cast<const Storage<F::Scale::kBits>*>(
          scales_row + block * in.scales.column_stride);
    }
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    float scale = 1;
    if constexpr (F::kHasScales) scale = Native<typename F::Scale>::decode(scales[step]);
    const auto chunk = codes[step].aligned(place.chunk(step));
    float values[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = chunk[i] * scale * global;
    if (place.has(step)) values_row[place.chunk(step)] = Values::of(values);
  }
}

template <typename F, typename Out>
__global__ void __launch_bounds__(VectorTiling<Out>::kThreads)
    dequantize_vectors(const Matrix in, const View out, const VectorTiling<Out> tiling) {
  expand<F, Out>(in, out, tiling);
}

template <typename Out>
__global__ void __launch_bounds__(ShortTiling::kThreads)
    dequantize_short(const Matrix in, const View out, const ShortTiling tiling) {
  visit(in.format, [&](auto traits) {
    if constexpr (!decltype(traits)::kDense) expand<decltype(traits), Out>(in, out, tiling);
  });
}

// Any formats, strides and alignment.
__global__ void __launch_bounds__(ScalarTiling::kThreads)
    dequantize_scalars(const Matrix in, const Matrix out, const ScalarTiling tiling) {
  const Place place = tiling.place();
  ptx::release_successor();
  ptx::wait_for_predecessor();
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

// Returns false, having launched nothing, if the matrix is large enough to need bandwidth.
template <typename Out>
bool launch_short(const Queue& queue, const Matrix& in, const Matrix& out, bool overlap) {
  if constexpr (Out::kBits == 16) {
    const ShortTiling tiling(in);
    Grid grid = tiling.grid(overlap);
    // Unused, but it selects the matmul kernels' split of L1, so that they can share an SM.
    grid.shared_bytes = 16;
    if (grid.blocks <= 4 * int64_t{queue.device->sms}) {
      launch<dequantize_short<Out>>(queue, grid, in, out.codes, tiling);
      return true;
    }
  }
  return false;
}

// Returns false, having launched nothing, unless the operands suit the vector kernels.
template <typename F, typename OutFormat>
bool launch_vectors(const Queue& queue, const Matrix& in, const Matrix& out, bool overlap) {
  if constexpr (!F::kDense && OutFormat::kDense) {
    using Out = typename OutFormat::Element;
    constexpr int kChunk = VectorTiling<Out>::kChunk;
    if (has_vector_rows(in, kChunk, Codes<typename F::Element, kChunk>::kAlignment) &&
        has_vector_rows(out, kChunk, 16)) {
      if (launch_short<Out>(queue, in, out, overlap)) return true;
      const VectorTiling<Out> tiling(in);
      launch<dequantize_vectors<F, Out>>(queue, tiling.grid(overlap), in, out.codes, tiling);
      return true;
    }
  }
  return false;
}

}  // namespace

void dequantize(const Queue& queue, const Matrix& in, const Matrix& out, bool overlap) {
  if (in.batches == 0 || in.rows == 0 || in.columns == 0) return;
  const bool launched = visit(in.format, [&](auto from) {
    return visit(out.format, [&](auto to) {
      return launch_vectors<decltype(from), decltype(to)>(queue, in, out, overlap);
    });
  });
  if (launched) return;
  const ScalarTiling tiling(in);
  launch<dequantize_scalars>(queue, tiling.grid(overlap), in, out, tiling);
}

}  // namespace mxmm::cuda
