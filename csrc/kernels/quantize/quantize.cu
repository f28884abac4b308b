// The two passes that quantise a dense matrix: one finds its global scales, one writes its codes
// and block scales. In both a thread loads all its chunks of 16 elements before it uses the first.
//
// A chunk takes the vector path, or else the scalar one: that serves strided, misaligned and ragged
// rows, and values too extreme for the vector path's arithmetic.
#include "kernels/quantize/quantize.h"

#include "kernels/quantize/chunks.cuh"

namespace mxmm::cuda {
namespace {

constexpr int kChunk = 16;

template <typename F>
constexpr int kChunksPerBlock = ceil_div(F::kBlock, kChunk);
// A block of several rows is a whole tile. The steps were timed on an H100: four in place of two
// gain a few percent in the 4-bit formats, but double the code.
template <typename F>
using QuantizeTiling =
    std::conditional_t<F::kBlockRows == 1, Tiling<kChunk, 2, 128>,
                       Tiling<kChunk, 4, F::kBlockRows * kChunksPerBlock<F> / 4>>;
using GlobalScaleTiling = Tiling<kChunk, 4>;

// A chunk in memory, for the scalar path.
struct Run {
  const uint8_t* values;
  int64_t stride;
  int count;
};

template <typename In, bool FiniteOnly>
__device__ __noinline__ float scalar_amax(Run run) {
  float amax = 0;
#pragma unroll 1
  for (int i = 0; i < run.count; ++i) {
    const float value = load<In>(run.values, run.stride, i);
    amax = larger_magnitude(amax, FiniteOnly ? finite_or_zero(value) : value);
  }
  return amax;
}

template <typename In, typename Element>
__device__ __noinline__ void scalar_encode(Run run, float divisor, uint8_t* codes) {
#pragma unroll 1
  for (int i = 0; i < run.count * Element::kBits / 8; ++i) {
    codes[i] = packed_byte<Element>(i, [&](int index) {
      return element_code<Element>(load<In>(run.values, run.stride, index), divisor);
    });
  }
}

// A thread's chunks. The registers hold zeros beyond the matrix, and everywhere without `vectors`.
template <typename In, int Steps>
class Source {
 public:
  using Values = Chunk<In, kChunk>;

  __device__ __forceinline__ Source(const Matrix& x, const Place& place, bool vectors)
      : x_(x), place_(place) {
    const auto* row = reinterpret_cast<const Values*>(x.codes.row(place.batch, place.row));
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      if (vectors && place.has(step)) values_[step] = row[place.chunk(step)];
    }
  }

  __device__ __forceinline__ const Values& values(int step) const { return values_[step]; }

  __device__ __forceinline__ float vector_amax(int step) const { return chunk_amax(values_[step]); }

  __device__ __forceinline__ Run run(int step) const {
    const int64_t column = int64_t{place_.chunk(step)} * kChunk;
    const int count = place_.has(step) ? min(static_cast<int>(x_.columns - column), kChunk) : 0;
    const int64_t stride = x_.codes.column_stride;
    return {x_.codes.row(place_.batch, place_.row) + column * stride, stride, count};
  }

 private:
  const Matrix& x_;
  const Place& place_;
  Values values_[Steps] = {};
};

// The greatest magnitude in each aligned group of `lanes` threads of a warp.
__device__ __forceinline__ float group_max(float value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    if (distance >= lanes) break;
    value = larger_magnitude(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

// At most once per kernel: nothing guards the shared array against a second use.
template <int Threads>
__device__ __forceinline__ float tile_max(float value) {
  constexpr int kWarps = Threads / kWarpLanes;
  __shared__ float by_warp[kWarps];
  value = warp_max(value);
  if (threadIdx.x % kWarpLanes == 0) by_warp[threadIdx.x / kWarpLanes] = value;
  __syncthreads();
  return warp_max(by_warp[threadIdx.x % kWarps]);
}

// `out` starts as zeros. Positive floats order as integers do, so an integer maximum joins tiles.
template <typename In>
__global__ void __launch_bounds__(GlobalScaleTiling::kThreads)
    find_global_scales(const Matrix x, const GlobalScaleTiling tiling, bool vectors, float range,
                       bool per_row, float* out) {
  constexpr int kSteps = GlobalScaleTiling::kSteps;
  const Place place = tiling.place();
  const Source<In, kSteps> source(x, place, vectors);
  float amax = 0;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) amax = larger_magnitude(amax, source.vector_amax(step));
  if (!vectors || !is_finite(amax)) {
    amax = 0;
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      amax = fmaxf(amax, scalar_amax<In, true>(source.run(step)));
    }
  }

  if (per_row) {
    const int lanes = min(place.lanes, kWarpLanes);
    amax = group_max(amax, lanes);
    if ((threadIdx.x & (lanes - 1)) != 0 || place.row >= x.rows) return;
    out += place.batch * x.rows + place.row;
  } else {
    amax = tile_max<GlobalScaleTiling::kThreads>(amax);
    if (threadIdx.x != 0) return;
    out += place.batch;
  }
  atomicMax(reinterpret_cast<int*>(out), bit_cast<int>(global_scale_for(amax, range)));
}

template <typename In, typename F>
__global__ void __launch_bounds__(QuantizeTiling<F>::kThreads)
    quantize_tiles(const Matrix x, const Matrix out, const QuantizeTiling<F> tiling, bool vectors,
                   Recipe recipe) {
  using Element = typename F::Element;
  using Scale = Native<typename F::Scale>;
  using Codes = Chunk<Element, kChunk>;
  constexpr int kSteps = QuantizeTiling<F>::kSteps;
  const Place place = tiling.place();
  const Source<In, kSteps> source(x, place, vectors);
  const float global = usable_global(place.chunks > 0 ? out.global(place.batch, place.row) : 1);

  float amax[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) amax[step] = source.vector_amax(step);
  if (F::kHasScales && !vectors) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) amax[step] = scalar_amax<In, false>(source.run(step));
  }
  float demand = 0;
  if constexpr (F::kBlockRows > 1) {
    float row_amax = 0;
#pragma unroll
    for (const float part : amax) row_amax = larger_magnitude(row_amax, part);
    demand = tile_max<QuantizeTiling<F>::kThreads>(scale_demand<F>(row_amax, global));
  }

  uint8_t* codes_row = out.codes.row(place.batch, place.row);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint32_t chunk = place.chunk(step);
    float divisor = global;
    if constexpr (F::kHasScales) {
      if constexpr (F::kBlockRows == 1) {
        demand = scale_demand<F>(group_max(amax[step], kChunksPerBlock<F>), global);
      }
      const uint32_t scale = scale_code<F, Scale>(demand, recipe);
      if (place.has(step) && chunk % kChunksPerBlock<F> == 0 && place.row % F::kBlockRows == 0) {
        store_scale<F>(out, place.batch, place.row, chunk / kChunksPerBlock<F>, scale);
      }
      divisor = divisor_for<F, Scale>(scale, global);
    }
    if (!place.has(step)) continue;
    uint8_t* codes = codes_row + int64_t{chunk} * Codes::kBytes;
    const float tame_divisor = tamed(amax[step], divisor);
    if (vectors && divides_by_reciprocal(amax[step], tame_divisor)) {
      *reinterpret_cast<Codes*>(codes) = vector_encode<Element>(
          source.values(step), tame_divisor, __frcp_rn(tame_divisor), kIsMx<F> && global == 1);
    } else {
      scalar_encode<In, Element>(source.run(step), divisor, codes);
    }
  }
}

template <typename InFormat, typename F>
void launch_quantize(const Queue& queue, const Matrix& x, const Matrix& out, Recipe recipe) {
  if constexpr (InFormat::kDense && !F::kDense) {
    using Tiles = QuantizeTiling<F>;
    constexpr int kTileLanes = Tiles::kThreads / F::kBlockRows;
    const Tiles tiling = F::kBlockRows > 1 ? Tiles(x, kTileLanes, kTileLanes)
                                           : input_tiling<Tiles>(x, kChunksPerBlock<F>);
    launch<quantize_tiles<typename InFormat::Element, F>>(queue, tiling.grid(), x, out, tiling,
                                                          has_vector_rows(x, kChunk, 16), recipe);
  }
}

}  // namespace

void global_scale(const Queue& queue, const Matrix& x, float range, bool per_row, float* out) {
  const int64_t count = x.batches * (per_row ? x.rows : 1);
  if (count == 0) return;
  check(cudaMemsetAsync(out, 0, count * sizeof(float), static_cast<cudaStream_t>(queue.stream)));
  const auto tiling = input_tiling<GlobalScaleTiling>(x, 1);
  visit(x.format, [&](auto traits) {
    if constexpr (decltype(traits)::kDense) {
      launch<find_global_scales<typename decltype(traits)::Element>>(
          queue, tiling.grid(), x, tiling, has_vector_rows(x, kChunk, 16), range, per_row, out);
    }
  });
}

void quantize(const Queue& queue, const Matrix& x, const Matrix& out, Recipe recipe) {
  if (x.batches == 0 || x.rows == 0 || x.columns == 0) return;
  if (recipe == Recipe::kMse) {
    quantize_by_search(queue, x, out);
    return;
  }
  visit(x.format, [&](auto from) {
    visit(out.format,
          [&](auto to) { launch_quantize<decltype(from), decltype(to)>(queue, x, out, recipe); });
  });
}

}  // namespace mxmm::cuda
