// How the conversion kernels cover a batch of matrices. A thread takes a chunk of consecutive
// elements from each of Steps rows, and a block's threads form a rectangle whose width is chosen at
// launch, so that neither narrow nor wide matrices leave many idle:
//
//   step 0:  t0 t1 t2 t3      `lanes` threads across, here 4
//            t4 t5 t6 t7
//   step 1:  t0 t1 t2 t3
//            t4 t5 t6 t7
#pragma once

#include <algorithm>
#include <cstdint>

#include "formats/matrix.h"
#include "kernels/launch.cuh"

namespace mxmm::cuda {

constexpr int kTileThreads = 256;
constexpr int kWarpLanes = 32;
constexpr uint32_t kWholeWarp = 0xffffffffU;

// A thread's share. Its chunks may lie beyond the matrix.
struct Place {
  uint32_t batch;
  uint32_t first_row;
  uint32_t row_step;
  uint32_t column;

  __device__ uint32_t row(int step) const { return first_row + step * row_step; }
};

template <int Chunk, int Steps>
class Tiling {
 public:
  static constexpr int kChunk = Chunk;
  static constexpr int kSteps = Steps;

  // Takes the widest rectangle within the limits, which are powers of two, that pads rows little.
  Tiling(const Matrix& matrix, int min_lanes, int max_lanes) {
    const auto chunks = ceil_div<int64_t>(matrix.columns, Chunk);
    int lanes = max_lanes;
    while (lanes > min_lanes && ceil_div<int64_t>(chunks, lanes) * lanes > chunks + chunks / 16) {
      lanes /= 2;
    }
    lanes_log2_ = __builtin_ctz(lanes);
    across_ = std::max<int64_t>(1, ceil_div<int64_t>(chunks, lanes));
    down_ = std::max<int64_t>(1, ceil_div<int64_t>(matrix.rows, kTileThreads / lanes * Steps));
  }

  // An empty matrix gets one block too.
  Grid grid(const Matrix& matrix) const { return {matrix.batches * across_ * down_, kTileThreads}; }

  __device__ int lanes() const { return 1 << lanes_log2_; }

  __device__ Place place() const {
    const uint32_t band = blockIdx.x / across_;
    const uint32_t batch = band < down_ ? 0 : band / down_;
    const uint32_t row_step = kTileThreads >> lanes_log2_;
    return {batch, (band - batch * down_) * row_step * Steps + (threadIdx.x >> lanes_log2_),
            row_step,
            ((blockIdx.x - band * across_ << lanes_log2_) + (threadIdx.x & lanes() - 1)) * Chunk};
  }

 private:
  int lanes_log2_;
  uint32_t across_;
  uint32_t down_;
};

// Whether every row is a whole number of chunks that can each be read in pieces of `bytes`.
inline bool has_vector_rows(const Matrix& matrix, int chunk, int bytes) {
  const View& view = matrix.codes;
  return matrix.columns % chunk == 0 &&
         view.column_stride == ceil_div(info(matrix.format).code_bits, 8) &&
         (reinterpret_cast<intptr_t>(view.data) | view.batch_stride | view.row_stride) % bytes == 0;
}

}  // namespace mxmm::cuda
