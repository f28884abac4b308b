// Stages x in 16-bit planes. A thread takes one chunk of columns down a few rows, which share the
// columns' scales.
#include "kernels/quantize/activations.h"
#include "kernels/quantize/chunks.cuh"
#include "ptx/grid.cuh"

namespace mxmm::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChunk = kChunkBytes / 2;
constexpr int kRows = 4;

// Two bf16 parts, once `low` is rounded. Both have the value's sign, and are zero only if it is, so
// that an infinite weight gives Inf and not Inf - Inf or 0 x Inf. Cutting cannot overflow either.
__device__ __forceinline__ void split(float value, float& high, float& low) {
  const float cut = __uint_as_float(__float_as_uint(value) & 0xffff0000U);
  high = cut == value ? 0.5F * value : cut;
  low = cut == value ? high : value - cut;
}

template <typename In>
__global__ void __launch_bounds__(kThreads)
    write_planes_kernel(const Matrix x, const View column_scales, const Matrix out, int planes,
                        bool vectors) {
  using Values = Chunk<In, kChunk>;
  const auto chunks = ceil_div<uint64_t>(x.columns, kChunk);
  const auto bands = ceil_div<uint64_t>(x.rows, kRows);
  const uint64_t thread = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const auto column = static_cast<int>(thread % chunks * kChunk);
  const auto first_row = static_cast<int>(thread / chunks % bands * kRows);
  const auto batch = static_cast<int64_t>(thread / chunks / bands);
  const int count = static_cast<int>(x.columns) - column;
  ptx::wait_for_predecessor();
  ptx::release_successor();
  if (batch >= x.batches) return;

  Values rows[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int64_t stride = x.codes.column_stride;
    const uint8_t* from =
        x.codes.row(batch, min(first_row + r, static_cast<int>(x.rows) - 1)) + column * stride;
    rows[r] = vectors && count >= kChunk ? *reinterpret_cast<const Values*>(from)
                                         : gather<In, kChunk>(from, stride, count);
  }
  const bool scaled = column_scales.data != nullptr;
  const auto scales = gather<F32, kChunk>(column_scales.row(batch, column),
                                          column_scales.row_stride, scaled ? count : 0);

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (first_row + r >= x.rows) break;
    const auto store = [&](int plane, const auto& chunk) {
      uint8_t* to = out.codes.row(batch, plane * x.rows + first_row + r) + 2 * int64_t{column};
      *reinterpret_cast<uint4*>(to) = bit_cast<uint4>(chunk);
    };
    float values[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = __fmul_rn(rows[r][i], scaled ? scales[i] : 1);
    if (planes == 2) {
      float low[kChunk];
#pragma unroll
      for (int i = 0; i < kChunk; ++i) split(values[i], values[i], low[i]);
      store(1, Chunk<BF16, kChunk>::of(low));
    }
    if (out.format == Format::kBf16) {
      store(0, Chunk<BF16, kChunk>::of(values));
    } else {
      store(0, Chunk<F16, kChunk>::of(values));
    }
  }
}

}  // namespace

void write_planes(const Queue& queue, const Matrix& x, const View& column_scales, const Matrix& out,
                  int planes, bool overlap) {
  const int64_t threads =
      x.batches * ceil_div<int64_t>(x.rows, kRows) * ceil_div<int64_t>(x.columns, kChunk);
  if (threads == 0) return;
  const Grid grid{ceil_div<int64_t>(threads, kThreads), kThreads, 0, overlap};
  visit(x.format, [&](auto format) {
    if constexpr (decltype(format)::kDense) {
      launch<write_planes_kernel<typename decltype(format)::Element>>(
          queue, grid, x, column_scales, out, planes, has_vector_rows(x, 1, kChunkBytes));
    }
  });
}

}  // namespace mxmm::cuda
