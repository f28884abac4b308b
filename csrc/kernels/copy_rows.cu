// Copies for operands that a kernel can't read as they lie. Even a copy of a weight's codes is far
// cheaper than the general kernel.
#include "kernels/launch.cuh"
#include "kernels/linear.h"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"

namespace mxmm::cuda {
namespace {

constexpr int kThreads = 256;

struct Copy {
  View from;
  View to;  // its rows are whole chunks, with no gaps
  int64_t batches;
  int rows;
  int columns;  // in items
  int repeats;  // rows of `to` for each of `from`
};

// A thread gathers one chunk, with zeros past the end of the row.
template <typename Item>
__global__ void __launch_bounds__(kThreads) copy_rows_kernel(const Copy copy) {
  constexpr int kItems = kChunkBytes / sizeof(Item);
  ptx::release_successor();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row_chunks = copy.to.row_stride / kChunkBytes;
  const int64_t batch = index / row_chunks / copy.rows;
  const auto row = static_cast<int>(index / row_chunks % copy.rows);
  const int64_t first = index % row_chunks * kItems;
  const uint8_t* source = copy.from.row(batch, row / copy.repeats);
  // Loading from a clamped position rather than under a branch lets all the loads fly together.
  const auto item = [&](int i) {
    return source + min(first + i, int64_t{copy.columns} - 1) * copy.from.column_stride;
  };
  if (batch < copy.batches) ptx::prefetch_line(item(0));
  ptx::wait_for_predecessor();
  if (batch >= copy.batches) return;
  struct alignas(kChunkBytes) Chunk {
    Item items[kItems];
  } chunk;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const Item value = *reinterpret_cast<const Item*>(item(i));
    chunk.items[i] = first + i < copy.columns ? value : Item{};
  }
  reinterpret_cast<Chunk*>(copy.to.data)[index] = chunk;
}

template <typename Item>
void copy_rows(const Queue& queue, const Copy& copy, bool overlap) {
  const int64_t chunks = copy.batches * copy.rows * (copy.to.row_stride / kChunkBytes);
  // Shared memory is unused, but selects the matmul kernels' split of L1, so that they can overlap.
  const Grid grid{ceil_div<int64_t>(chunks, kThreads), kThreads, 16, overlap};
  launch<copy_rows_kernel<Item>>(queue, grid, copy);
}

}  // namespace

void copy_scales(const Queue& queue, const Matrix& from, const Matrix& to, bool overlap) {
  const FormatInfo& format = info(to.format);
  const Copy copy{from.scales,
                  to.scales,
                  to.batches,
                  ceil_div<int>(to.rows, format.block_rows),
                  ceil_div<int>(to.columns, format.block),
                  info(from.format).block_rows / format.block_rows};
  if (format.scale_bits == 8) {
    copy_rows<uint8_t>(queue, copy, overlap);
  } else {
    copy_rows<uint32_t>(queue, copy, overlap);
  }
}

void copy_codes(const Queue& queue, const Matrix& from, const View& to, bool overlap) {
  const int code_bits = info(from.format).code_bits;
  const int64_t bytes = from.columns * code_bits / 8;
  View items = from.codes;
  int64_t width = ceil_div(code_bits, 8);
  if (items.column_stride == width) {  // then as wide as every row allows
    const int64_t spread = reinterpret_cast<intptr_t>(items.data) | items.batch_stride |
                           items.row_stride | bytes | kChunkBytes;
    items.column_stride = width = spread & -spread;
  }
  const Copy copy{
      items, to, from.batches, static_cast<int>(from.rows), static_cast<int>(bytes / width), 1};
  const auto launch_copy = width == 16  ? copy_rows<uint4>
                           : width == 8 ? copy_rows<uint2>
                           : width == 4 ? copy_rows<uint32_t>
                           : width == 2 ? copy_rows<uint16_t>
                                        : copy_rows<uint8_t>;
  launch_copy(queue, copy, overlap);
}

}  // namespace mxmm::cuda
