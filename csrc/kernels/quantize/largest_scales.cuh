// Finds the byte of each weight row's largest block scale, without its sign. NaN is the largest.
#pragma once

#include <cstdint>

#include "formats/matrix.h"
#include "kernels/quantize/tiling.cuh"

namespace mxmm::cuda {

class ScaleSearch {
  static constexpr int kInFlight = 4;

 public:
  ScaleSearch() = default;

  // The results go to `largest`, as [batch][row].
  ScaleSearch(const Matrix& w, uint8_t* largest)
      : scales_(w.scales),
        largest_(largest),
        all_rows_(w.batches * w.rows),
        rows_(static_cast<uint32_t>(w.rows)),
        bytes_(static_cast<int>(w.columns / info(w.format).block)),
        mask_(w.format == Format::kNvfp4 ? 0x7f7f7f7f : ~0U) {
    const int64_t spread = reinterpret_cast<intptr_t>(scales_.data) | scales_.batch_stride |
                           scales_.row_stride | bytes_ | sizeof(uint4);
    width_ = scales_.column_stride == 1 ? static_cast<int>(spread & -spread) : 1;
    while (lanes_log2_ > 1 && kInFlight * width_ << (lanes_log2_ - 1) >= bytes_) --lanes_log2_;
  }

  int64_t blocks(int threads) const { return ceil_div<int64_t>(all_rows_, threads >> lanes_log2_); }

  __device__ void run(uint32_t block) const {
    const int64_t row = int64_t{block} * (blockDim.x >> lanes_log2_) + (threadIdx.x >> lanes_log2_);
    uint32_t largest = 0;
    if (row < all_rows_) {
      const int64_t batch = all_rows_ == rows_ ? 0 : row / rows_;
      const uint8_t* from = scales_.row(batch, row - batch * rows_);
      largest = width_ == 16  ? scan<uint4>(from)
                : width_ >= 4 ? scan<uint32_t>(from)
                : width_ == 2 ? scan<uint16_t>(from)
                              : scan<uint8_t>(from);
    }
    for (int i = 1; i < 1 << lanes_log2_; i *= 2)
      largest = max(largest, __shfl_xor_sync(~0U, largest, i));
    if (row < all_rows_ && lane() == 0) largest_[row] = largest;
  }

 private:
  __device__ int lane() const { return threadIdx.x & ((1 << lanes_log2_) - 1); }

  template <typename Load>
  __device__ uint32_t scan(const uint8_t* from) const {
    const int step = sizeof(Load) << lanes_log2_;
    uint32_t halves = 0;  // whose upper bytes count
    const auto take = [&](uint32_t word) {
      halves = __vmaxu2(halves, __vmaxu2(word & mask_, (word & mask_) << 8));
    };
#pragma unroll 1
    for (int at = lane() * sizeof(Load); at < bytes_; at += kInFlight * step) {
      Load loaded[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (at + i * step >= bytes_) break;
        loaded[i] =
            __ldcg(reinterpret_cast<const Load*>(from + (at + i * step) * scales_.column_stride));
      }
#pragma unroll
      for (const Load& each : loaded) {
        if constexpr (sizeof(Load) == sizeof(uint4)) {
          take(each.x), take(each.y), take(each.z), take(each.w);
        } else {
          take(each);
        }
      }
    }
    return max(halves >> 24, halves >> 8 & 0xff);
  }

  View scales_;
  uint8_t* largest_ = nullptr;
  int64_t all_rows_ = 0;
  uint32_t rows_ = 0;
  int bytes_ = 0;  // in a row
  uint32_t mask_ = 0;
  int lanes_log2_ = 3;  // that share a row
  int width_ = 0;       // of the loads that every row allows
};

}  // namespace mxmm::cuda
