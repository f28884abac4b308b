// The two passes that quantise a dense matrix: one finds its global scales, one writes its codes
// and block scales. In both a thread holds chunks of 16 elements, all loaded before the first is
// used.
//
// Each chunk has a vector path and a scalar one, which is the CPU's code. The scalar path serves
// strided, misaligned and ragged rows, and values too extreme for the vector path's arithmetic.
#include "kernels/quantize/quantize.h"

#include "kernels/quantize/codecs.cuh"
#include "kernels/quantize/tiling.cuh"

namespace mxmm::cuda {
namespace {

constexpr int kChunk = 16;

// Threads that share a block along its row. A block of several rows is a whole tile.
template <typename F>
constexpr int kBlockLanes = ceil_div(F::kBlock, kChunk);
template <typename F>
using QuantizeTiling =
    Tiling<kChunk, (F::kBlockRows > 1 ? F::kBlockRows * kBlockLanes<F> / kTileThreads : 2)>;
using GlobalScaleTiling = Tiling<kChunk, 4>;

template <typename In, bool FiniteOnly>
__device__ __noinline__ float scalar_amax(const uint8_t* values, int64_t stride, int count) {
  return amax_of<In, FiniteOnly>(values, stride, count);
}

template <typename In, typename Element>
__device__ __noinline__ void scalar_encode(const uint8_t* values, int64_t stride, int count,
                                           float divisor, uint8_t* codes) {
  encode_run<In, Element>(values, stride, count, divisor, codes);
}

// One thread's chunk of one row.
template <typename In>
struct Source {
  const uint8_t* address;
  int count;  // 0 beyond the matrix
  Chunk<In, kChunk> values;

  __device__ __forceinline__ void read(const Matrix& x, const Place& place, int step,
                                       bool vectors) {
    const int remaining = static_cast<int>(x.columns) - static_cast<int>(place.column);
    count = place.row(step) < static_cast<uint32_t>(x.rows) ? max(0, min(remaining, kChunk)) : 0;
    address = x.codes.row(place.batch, place.row(step)) + place.column * x.codes.column_stride;
    values = {};
    if (vectors && count > 0) values = *reinterpret_cast<const Chunk<In, kChunk>*>(address);
  }

  // Inf or NaN if a value is.
  __device__ __forceinline__ float vector_amax() const {
    if constexpr (In::kBits == 16) {
      auto amax = __habs2(as_pair<In>(values.words[0]));
#pragma unroll
      for (int i = 1; i < kChunk / 2; ++i) {
        amax = __hmax2_nan(amax, __habs2(as_pair<In>(values.words[i])));
      }
      return __low2float(__hmax2_nan(amax, __lowhigh2highlow(amax)));
    } else {
      float amax = 0;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) amax = larger_magnitude(amax, values[i]);
      return amax;
    }
  }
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

__device__ __forceinline__ float warp_max(float value) {
  return bit_cast<float>(__reduce_max_sync(kWholeWarp, magnitude_bits(value)));
}

// At most once per kernel: nothing guards the shared array against a second use.
__device__ __forceinline__ float tile_max(float value) {
  constexpr int kWarps = kTileThreads / kWarpLanes;
  __shared__ float by_warp[kWarps];
  value = warp_max(value);
  if (threadIdx.x % kWarpLanes == 0) by_warp[threadIdx.x / kWarpLanes] = value;
  __syncthreads();
  return warp_max(by_warp[threadIdx.x % kWarps]);
}

// `out` starts as zeros. Positive floats order as integers do, so an integer maximum joins tiles.
template <typename In>
__global__ void __launch_bounds__(kTileThreads)
    find_global_scales(const Matrix x, const GlobalScaleTiling tiling, bool vectors, float range,
                       bool per_row, float* out) {
  constexpr int kSteps = GlobalScaleTiling::kSteps;
  const Place place = tiling.place();
  const auto raise = [&](int64_t index, float amax) {
    atomicMax(reinterpret_cast<int*>(out + index), bit_cast<int>(global_scale_for(amax, range)));
  };
  Source<In> sources[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) sources[step].read(x, place, step, vectors);

  const int lanes = min(tiling.lanes(), kWarpLanes);
  float thread_amax = 0;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const Source<In>& source = sources[step];
    float amax = source.vector_amax();
    if (!vectors || !is_finite(amax)) {
      amax = scalar_amax<In, true>(source.address, x.codes.column_stride, source.count);
    }
    thread_amax = fmaxf(thread_amax, amax);
    if (per_row) {
      amax = lanes == kWarpLanes ? warp_max(amax) : group_max(amax, lanes);
      if ((threadIdx.x & lanes - 1) == 0 && place.row(step) < x.rows) {
        raise(place.batch * x.rows + place.row(step), amax);
      }
    }
  }
  if (!per_row) {
    const float amax = tile_max(thread_amax);
    if (threadIdx.x == 0) raise(place.batch, amax);
  }
}

// With r the correctly rounded 1/d, one correction of x r by its exact residual gives the correctly
// rounded x/d (Markstein's theorem), so long as nothing overflows or underflows. Within these
// bounds only quotients that encode as zero can underflow.
__device__ __forceinline__ bool divides_by_reciprocal(float amax, float divisor) {
  return amax <= 0x1p60F && divisor >= 0x1p-60F && divisor <= 0x1p60F;
}

template <typename In, typename Element>
__device__ __forceinline__ void vector_encode(const Chunk<In, kChunk>& values, float divisor,
                                              uint8_t* codes) {
  const float reciprocal = __frcp_rn(divisor);
  Chunk<Element, kChunk>::store(codes, [&](int i) {
    const float estimate = __fmul_rn(values[i], reciprocal);
    // Of the two ways to sign the residual, this one keeps the sign of a zero.
    return fmaf(-fmaf(estimate, divisor, -values[i]), reciprocal, estimate);
  });
}

template <typename In, typename F>
__global__ void __launch_bounds__(kTileThreads)
    quantize_tiles(const Matrix x, const Matrix out, const QuantizeTiling<F> tiling, bool vectors,
                   Recipe recipe) {
  using Element = typename F::Element;
  constexpr int kSteps = QuantizeTiling<F>::kSteps;
  const Place place = tiling.place();
  const int64_t stride = x.codes.column_stride;
  Source<In> sources[kSteps];
  float globals[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    sources[step].read(x, place, step, vectors);
    globals[step] = sources[step].count > 0 ? out.global(place.batch, place.row(step)) : 1;
  }

  float amax[kSteps];
  float demands[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const Source<In>& source = sources[step];
    globals[step] = usable_global(globals[step]);
    amax[step] = source.vector_amax();
    if constexpr (F::kHasScales) {
      if (!vectors) amax[step] = scalar_amax<In, false>(source.address, stride, source.count);
      demands[step] = scale_demand<F>(amax[step], globals[step]);
    }
  }
  if constexpr (F::kBlockRows > 1) {
#pragma unroll
    for (int step = 1; step < kSteps; ++step) {
      demands[0] = larger_magnitude(demands[0], demands[step]);
    }
    demands[0] = tile_max(demands[0]);
  } else if constexpr (F::kHasScales) {
#pragma unroll
    for (float& demand : demands) demand = group_max(demand, kBlockLanes<F>);
  }

#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const Source<In>& source = sources[step];
    if (source.count == 0) return;
    const uint32_t row = place.row(step);
    float divisor = globals[step];
    if constexpr (F::kHasScales) {
      const uint32_t scale = scale_code<F>(demands[F::kBlockRows > 1 ? 0 : step], recipe);
      if (place.column % F::kBlock == 0 && row % F::kBlockRows == 0) {
        store_scale<F>(out, place.batch, row, place.column, scale);
      }
      divisor = divisor_for<F>(scale, globals[step]);
    }
    uint8_t* codes = out.codes.row(place.batch, row) + place.column / (8 / Element::kBits);
    // Zeros get the least scale there is, but any divisor gives them the same codes.
    if (vectors && amax[step] == 0 && divisor > 0) divisor = 1;
    if (vectors && divides_by_reciprocal(amax[step], divisor)) {
      vector_encode<In, Element>(source.values, divisor, codes);
    } else {
      scalar_encode<In, Element>(source.address, stride, source.count, divisor, codes);
    }
  }
}

// In a transposed matrix, threads on neighbouring rows read neighbouring memory.
int most_useful_lanes(const Matrix& x, int min_lanes) {
  const bool transposed = x.codes.row_stride > 0 && x.codes.row_stride < x.codes.column_stride;
  return transposed ? min_lanes : kTileThreads;
}

template <typename InFormat, typename F>
void launch_quantize(const Queue& queue, const Matrix& x, const Matrix& out, Recipe recipe) {
  if constexpr (InFormat::kDense && !F::kDense) {
    constexpr int kLanes = kBlockLanes<F>;
    const QuantizeTiling<F> tiling(x, kLanes,
                                   F::kBlockRows > 1 ? kLanes : most_useful_lanes(x, kLanes));
    const bool vectors = has_vector_rows(x, kChunk, 16) &&
                         has_vector_rows(out, kChunk, kChunk * F::Element::kBits / 8);
    launch<quantize_tiles<typename InFormat::Element, F>>(queue, tiling.grid(x), x, out, tiling,
                                                          vectors, recipe);
  }
}

}  // namespace

void global_scale(const Queue& queue, const Matrix& x, float range, bool per_row, float* out) {
  const int64_t count = x.batches * (per_row ? x.rows : 1);
  if (count == 0) return;
  check(cudaMemsetAsync(out, 0, count * sizeof(float), static_cast<cudaStream_t>(queue.stream)));
  const GlobalScaleTiling tiling(x, 1, most_useful_lanes(x, 1));
  visit(x.format, [&](auto traits) {
    if constexpr (decltype(traits)::kDense) {
      launch<find_global_scales<typename decltype(traits)::Element>>(
          queue, tiling.grid(x), x, tiling, has_vector_rows(x, kChunk, 16), range, per_row, out);
    }
  });
}

void quantize(const Queue& queue, const Matrix& x, const Matrix& out, Recipe recipe) {
  if (x.batches == 0 || x.rows == 0 || x.columns == 0) return;
  visit(x.format, [&](auto from) {
    visit(out.format,
          [&](auto to) { launch_quantize<decltype(from), decltype(to)>(queue, x, out, recipe); });
  });
}

}  // namespace mxmm::cuda
