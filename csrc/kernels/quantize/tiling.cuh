// How the conversion kernels cover a batch of matrices. A thread takes Steps chunks of consecutive
// elements from one row, and a block's threads form a rectangle whose width is chosen at launch, so
// that neither narrow nor wide matrices leave many idle. With 4 lanes across and 2 steps:
//
//   row 0:  t0 t1 t2 t3 t0 t1 t2 t3
//   row 1:  t4 t5 t6 t7 t4 t5 t6 t7
#pragma once

#include <algorithm>
#include <cstdint>

#include "formats/matrix.h"
#include "kernels/launch.cuh"

namespace mxmm::cuda {

constexpr int kWarpLanes = 32;
constexpr uint32_t kWholeWarp = 0xffffffffU;

// A thread's share, counted in chunks along its row.
struct Place {
  uint32_t batch;
  uint32_t row;
  uint32_t first_chunk;
  uint32_t lanes;
  uint32_t chunks;  // that the row has: 0 beyond the matrix

  __device__ uint32_t chunk(int step) const { return first_chunk + step * lanes; }
  __device__ bool has(int step) const { return chunk(step) < chunks; }
};

template <int Chunk, int Steps, int Threads = 256>
class Tiling {
 public:
  static constexpr int kChunk = Chunk;
  static constexpr int kSteps = Steps;
  static constexpr int kThreads = Threads;

  // The limits on the rectangle's width are powers of two.
  explicit Tiling(const Matrix& matrix, uint32_t min_lanes = 1, uint32_t max_lanes = Threads)
      : rows_(matrix.rows), chunks_(ceil_div<int64_t>(matrix.columns, Chunk)) {
    const uint32_t needed = std::max(1U, ceil_div<uint32_t>(chunks_, Steps));
    lanes_ = max_lanes;
    while (lanes_ > min_lanes && is_too_wide(needed)) lanes_ /= 2;
    lanes_log2_ = __builtin_ctz(lanes_);
    across_ = ceil_div(needed, lanes_);
    down_ = std::max(1U, ceil_div(rows_, Threads / lanes_));
    batches_ = matrix.batches;
  }

  // An empty matrix gets one block too.
  Grid grid(bool overlap = false) const {
    return {int64_t{batches_} * across_ * down_, Threads, 0, overlap};
  }

  __device__ Place place() const {
    const uint32_t band = blockIdx.x / across_;
    const uint32_t batch = band < down_ ? 0 : band / down_;
    const uint32_t row =
        ((band - batch * down_) * (Threads >> lanes_log2_)) + (threadIdx.x >> lanes_log2_);
    const uint32_t first =
        (blockIdx.x - band * across_) * lanes_ * Steps + (threadIdx.x & (lanes_ - 1));
    return {batch, row, first, lanes_, row < rows_ ? chunks_ : 0};
  }

 private:
  // Idle threads cost less than accesses that cover only part of a cache line.
  bool is_too_wide(uint32_t needed) const {
    constexpr uint32_t kCoalescingLanes = 16;
    const uint32_t idle = ceil_div(needed, lanes_) * lanes_ - needed;
    return idle >= needed || (lanes_ > kCoalescingLanes && idle > needed / 16);
  }

  uint32_t rows_;
  uint32_t chunks_;
  uint32_t lanes_;
  uint32_t lanes_log2_;
  uint32_t across_;
  uint32_t down_;
  uint32_t batches_;
};

// Whether it is threads on neighbouring rows that read neighbouring memory.
inline bool is_column_major(const Matrix& matrix) {
  return matrix.codes.row_stride > 0 && matrix.codes.row_stride < matrix.codes.column_stride;
}

template <typename Tiles>
Tiles input_tiling(const Matrix& x, int min_lanes) {
  return Tiles(x, min_lanes, is_column_major(x) ? min_lanes : Tiles::kThreads);
}

// Whether every row is a whole number of chunks that can each be read in pieces of `bytes`.
inline bool has_vector_rows(const Matrix& matrix, int chunk, int bytes) {
  const View& view = matrix.codes;
  return matrix.columns % chunk == 0 &&
         view.column_stride == ceil_div(info(matrix.format).code_bits, 8) &&
         (reinterpret_cast<intptr_t>(view.data) | view.batch_stride | view.row_stride) % bytes == 0;
}

}  // namespace mxmm::cuda
