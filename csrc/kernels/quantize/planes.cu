// Stages x in 16-bit planes. A thread takes one chunk of columns down a few rows, which share the
// columns' scales. From a column-major x it reads that patch by columns and transposes it in
// registers; a warp's patches then lie 8 down and 4 across, so that it reads and writes whole
// sectors.
#include <utility>

#include "kernels/quantize/activations.h"
#include "kernels/quantize/chunks.cuh"
#include "ptx/grid.cuh"

namespace mxmm::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChunk = kChunkBytes / 2;
constexpr int kRows = 4;
constexpr int kColumnMajorStack = 8;

struct Config {
  int stack;  // consecutive threads whose patches lie one below the other
  bool row_vectors;
  bool column_vectors;
};

// Two bf16 parts, once `low` is rounded. Both have the value's sign, and are zero only if it is, so
// that an infinite weight gives Inf and not Inf - Inf or 0 x Inf. Cutting cannot overflow either.
__device__ __forceinline__ void split(float value, float& high, float& low) {
  const float cut = __uint_as_float(__float_as_uint(value) & 0xffff0000U);
  high = cut == value ? 0.5F * value : cut;
  low = cut == value ? high : value - cut;
}

template <typename In>
__device__ __forceinline__ void load_by_columns(const uint8_t* from, int64_t stride,
                                                Chunk<In, kChunk> (&rows)[kRows]) {
  Chunk<In, kRows> columns[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    columns[i] = *reinterpret_cast<const Chunk<In, kRows>*>(from + i * stride);
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int i = 0; i < kChunk / kPerWord<In>; ++i) {
      if constexpr (In::kBits == 32) {
        rows[r].words[i] = columns[i].words[r];
      } else {
        rows[r].words[i] = ptx::prmt(columns[2 * i].words[r / 2], columns[2 * i + 1].words[r / 2],
                                     r % 2 ? 0x7632 : 0x5410);
      }
    }
  }
}

template <typename In>
__global__ void __launch_bounds__(kThreads)
    write_planes_kernel(const Matrix x, const View column_scales, const Matrix out, int planes,
                        const Config config) {
  using Values = Chunk<In, kChunk>;
  const auto chunks = ceil_div<uint64_t>(x.columns, kChunk);
  const auto bands = ceil_div<uint64_t>(x.rows, kRows * config.stack);
  const uint64_t stack =
      uint64_t{blockIdx.x} * (kThreads / config.stack) + threadIdx.x / config.stack;
  const auto column = static_cast<int>(stack % chunks * kChunk);
  const auto first_row =
      static_cast<int64_t>(stack / chunks % bands * config.stack + threadIdx.x % config.stack) *
      kRows;
  const auto batch = static_cast<int64_t>(stack / chunks / bands);
  const int count = static_cast<int>(x.columns) - column;
  ptx::wait_for_predecessor();
  ptx::release_successor();
  if (batch >= x.batches || first_row >= x.rows) return;

  Values rows[kRows];
  const int64_t stride = x.codes.column_stride;
  if (config.column_vectors && count >= kChunk && first_row + kRows <= x.rows) {
    load_by_columns(x.codes.row(batch, first_row) + column * stride, stride, rows);
  } else {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const uint8_t* from = x.codes.row(batch, min(first_row + r, x.rows - 1)) + column * stride;
      rows[r] = config.row_vectors && count >= kChunk ? *reinterpret_cast<const Values*>(from)
                                                      : gather<In, kChunk>(from, stride, count);
    }
  }
  const bool scaled = column_scales.data != nullptr;
  const auto scales = gather<F32, kChunk>(scaled ? column_scales.row(batch, column) : nullptr,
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

Config config_for(const Matrix& x) {
  Matrix transposed = x;
  std::swap(transposed.codes.row_stride, transposed.codes.column_stride);
  return {is_column_major(x) && x.rows > kRows ? kColumnMajorStack : 1,
          has_vector_rows(x, 1, kChunkBytes),
          has_vector_rows(transposed, 1, kRows * info(x.format).code_bits / 8)};
}

}  // namespace

void write_planes(const Queue& queue, const Matrix& x, const View& column_scales, const Matrix& out,
                  int planes, bool overlap) {
  const Config config = config_for(x);
  const int64_t threads = x.batches * ceil_div<int64_t>(x.rows, kRows * config.stack) *
                          config.stack * ceil_div<int64_t>(x.columns, kChunk);
  if (threads == 0) return;
  const Grid grid{ceil_div<int64_t>(threads, kThreads), kThreads, 0, overlap};
  visit(x.format, [&](auto format) {
    if constexpr (decltype(format)::kDense) {
      launch<write_planes_kernel<typename decltype(format)::Element>>(queue, grid, x, column_scales,
                                                                      out, planes, config);
    }
  });
}

}  // namespace mxmm::cuda
