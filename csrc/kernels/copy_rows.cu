// Copies for operands that a kernel can't read as they lie. Block scales are a small part of an
// operand, so copying them is far cheaper than the general kernel.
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
  View chunks = from.codes;
  chunks.column_stride = kChunkBytes;
  copy_rows<uint4>(queue,
                   {chunks, to, from.batches, static_cast<int>(from.rows),
                    static_cast<int>(to.row_stride / kChunkBytes), 1},
                   overlap);
}

}  // namespace mxmm::cuda
