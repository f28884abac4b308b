// Quantises by the mse recipe. A thread takes one block. The search outweighs its loads, so the
// input's type is a run-time value.
#include "formats/search.h"

#include "kernels/quantize/chunks.cuh"
#include "kernels/quantize/quantize.h"

namespace mxmm::cuda {
namespace {

template <typename F>
using SearchTiling = Tiling<F::kBlock, 1, 128>;

template <int Count>
__device__ __forceinline__ void read_block(const Matrix& x, const Place& place, bool vectors,
                                           float (&values)[Count]) {
  const int64_t stride = x.codes.column_stride;
  const uint8_t* from = x.codes.row(place.batch, place.row) + place.chunk(0) * stride * Count;
  visit(x.format, [&](auto traits) {
    if constexpr (decltype(traits)::kDense) {
      using In = typename decltype(traits)::Element;
      const auto block = vectors ? *reinterpret_cast<const Chunk<In, Count>*>(from)
                                 : gather<In, Count>(from, stride, Count);
#pragma unroll
      for (int i = 0; i < Count; ++i) values[i] = block[i];
    }
  });
}

template <typename F>
__global__ void __launch_bounds__(SearchTiling<F>::kThreads)
    search_blocks(const Matrix x, const Matrix out, const SearchTiling<F> tiling, bool vectors) {
  using Element = typename F::Element;
  using Scale = Native<typename F::Scale>;
  using Codes = Chunk<Element, F::kBlock>;
  const Place place = tiling.place();
  if (!place.has(0)) return;
  const float global = usable_global(out.global(place.batch, place.row));
  float values[F::kBlock] = {};
  read_block(x, place, vectors, values);

  float amax = 0;
#pragma unroll
  for (const float value : values) amax = larger_magnitude(amax, value);
  const uint32_t scale = searched_scale_code<F, Scale>(values, amax, global);
  store_scale<F>(out, place.batch, place.row, place.chunk(0), scale);

  const float divisor = tamed(amax, divisor_for<F, Scale>(scale, global));
  Codes codes;
  if (is_finite(divisor)) {
#pragma unroll
    for (float& value : values) value /= divisor;
    codes = Codes::of(values);
  } else {
#pragma unroll
    for (uint32_t& word : codes.words) word = element_code<Element>(0, quiet_nan()) * 0x01010101U;
  }
  reinterpret_cast<Codes*>(out.codes.row(place.batch, place.row))[place.chunk(0)] = codes;
}

}  // namespace

void quantize_by_search(const Queue& queue, const Matrix& x, const Matrix& out) {
  visit(out.format, [&](auto traits) {
    using F = decltype(traits);
    if constexpr (kCanSearch<F>) {
      const auto tiling = input_tiling<SearchTiling<F>>(x, 1);
      launch<search_blocks<F>>(queue, tiling.grid(), x, out, tiling,
                               has_vector_rows(x, F::kBlock, 16));
    }
  });
}

}  // namespace mxmm::cuda
