// Fills pipeline stages with cp.async. Rows past the end of an operand are not copied: whatever is
// there reaches only sums that nobody stores. Columns past K are filled with zeros.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <type_traits>

#include "kernels/scheduler.cuh"
#include "plan/fusion.h"
#include "plan/geometry.h"
#include "ptx/bits.cuh"
#include "ptx/copy.cuh"

namespace mxmm::cuda {

// The stages of a pipeline, in turn.
struct Ring {
  uint32_t first;
  int stage_bytes;
  uint32_t end;

  __device__ Ring(uint32_t first, int stage_bytes, int stages)
      : first(first), stage_bytes(stage_bytes), end(first + stages * stage_bytes) {}
  __device__ uint32_t after(uint32_t stage) const {
    return stage + stage_bytes == end ? first : stage + stage_bytes;
  }
};

// An operand in shared memory: rows of RowBytes, whose 16-byte chunks are permuted so that the
// lanes that read together hit different banks. Each row XORs its byte offsets with Step times its
// index, modulo Period rows. With Fold, every second 128 bytes of a row swap neighbouring chunks
// too.
template <int RowBytes, int Step, int Period, bool Fold = false>
struct Swizzle {
  static constexpr int kRowBytes = RowBytes;
  static constexpr int kPitch = RowBytes;
  // Rows of 64 bytes share the banks in pairs.
  static constexpr int kRowsPerStep = RowBytes < 128 ? 2 : 1;

  __device__ static uint32_t offset(uint32_t row, uint32_t byte) {
    const uint32_t mask = row / kRowsPerStep % Period * Step % RowBytes;
    return row * RowBytes + (byte ^ mask ^ (Fold ? byte / 128 % 2 * 16 : 0));
  }
};

// The same with gaps between the rows instead; see code_pitch.
template <int RowBytes, int Pitch>
struct Padded {
  static constexpr int kRowBytes = RowBytes;
  static constexpr int kPitch = Pitch;

  __device__ static uint32_t offset(uint32_t row, uint32_t byte) { return row * Pitch + byte; }
};

// Copies codes or activations. A thread's chunks lie at constant distances along a row and down the
// rows, so that most addresses cost no instruction.
template <typename Layout, int Rows, int Threads>
class RowLoader {
  static constexpr int kRowBytes = Layout::kRowBytes;
  static constexpr int kThreadsPerRow =
      std::max(Threads / Rows, std::gcd(kRowBytes, 128) / kChunkBytes);
  static constexpr int kRowStep = Threads / kThreadsPerRow;
  static constexpr int kByteStep = kThreadsPerRow * kChunkBytes;
  static_assert(kRowStep % 8 == 0 && Rows % kRowStep == 0 && kRowBytes % kByteStep == 0);

 public:
  __device__ explicit RowLoader(int region_offset) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      to_[i] = ptx::keep(region_offset + Layout::offset(row(), byte() + i * kByteStep));
  }

  // The next fetch reads from `first_byte` of rows that hold `row_bytes`.
  __device__ void aim(const View& view, int batch, int first_row, int live_rows, int first_byte,
                      int row_bytes, RowView order = {}) {
    from_ =
        view.row(batch, static_cast<int>(order.stored(first_row + row()))) + first_byte + byte();
    from_step_ = view.row_stride * (kRowStep >> order.paired);
    rows_left_ = live_rows - row();
    bytes_left_ = row_bytes - first_byte - byte();
  }

  __device__ void fetch(uint32_t stage) {
    const uint8_t* from = from_;
#pragma unroll
    for (int row = 0; row < Rows; row += kRowStep, from += from_step_) {
#pragma unroll
      for (int i = 0; i < kRowBytes / kByteStep; ++i) {
        // The swizzle repeats every 256 bytes.
        const int odd = kByteStep < 256 ? i % 2 : 0;
        ptx::copy_async(stage + to_[odd] + row * Layout::kPitch + (i - odd) * kByteStep,
                        from + i * kByteStep, row < rows_left_, i * kByteStep >= bytes_left_);
      }
    }
    from_ += kRowBytes;
    bytes_left_ -= kRowBytes;
  }

 private:
  __device__ static int row() { return threadIdx.x / kThreadsPerRow; }
  __device__ static int byte() { return threadIdx.x % kThreadsPerRow * kChunkBytes; }

  const uint8_t* from_ = nullptr;
  int64_t from_step_ = 0;
  uint32_t to_[2];
  int rows_left_ = 0;
  int bytes_left_ = 0;
};

// Where the scales of a weight row are. Formats that differ only in how many rows share a scale use
// one kernel, so that is a run-time choice.
template <typename W>
struct ScaleRows {
  static constexpr int kBytes = W::Scale::kBits / 8;

  __device__ static bool are_shared(const Matrix& w) {
    return kBytes == 4 && w.format == Fp8Block::kId;
  }
  __device__ static uint32_t index(const Matrix& w, uint32_t row) {
    return are_shared(w) ? row / Fp8Block::kBlockRows : row;
  }
  __device__ static const uint8_t* start(const Matrix& w, int batch, uint32_t row) {
    return w.scales.row(batch, index(w, row));
  }
  // The row of a stage that holds the scales of its row `row`. Shared scales are copied once, since
  // L2 serves requests for one address one at a time.
  __device__ static int holder(const Matrix& w, int first_row, int row, RowView order = {}) {
    if (!are_shared(w)) return row;
    const uint32_t before = order.stored(first_row + row) % Fp8Block::kBlockRows << order.paired;
    return max(row - static_cast<int>(before), static_cast<int>(row & order.paired));
  }
  __device__ static int misalignment(const uint8_t* start) {
    return static_cast<int>(reinterpret_cast<uintptr_t>(start) % kChunkBytes);
  }
  // The byte of a row that holds column k's scale, and the bytes that k columns need.
  __device__ static int byte_of(uint32_t k) { return k / W::kBlock * kBytes; }
  __device__ static int bytes_for(uint32_t k) { return byte_of(k + W::kBlock - 1); }
};

// Copies the aligned chunks that cover each row's scales, and nothing past the row's end: the next
// row's scale could be a NaN, which zero codes would not cancel. The op sees to it that the last
// chunk lies within the scales' memory.
template <typename W, int Rows, int Threads>
class ScaleLoader {
  using Source = ScaleRows<W>;
  static constexpr int kThreadsPerRow = Threads / Rows;
  // A row takes at most 2 chunks, or as many as it has threads.
  static constexpr int kCopies = kThreadsPerRow == 1 ? 2 : 1;

 public:
  __device__ explicit ScaleLoader(const Stage& layout)
      : to_(layout.scales_offset + row() * layout.scale_pitch + chunk() * kChunkBytes) {}

  __device__ void aim(const Matrix& w, const Stage& layout, int batch, int first_row, int live_rows,
                      RowView order = {}) {
    const uint8_t* start = Source::start(w, batch, order.stored(first_row + row()));
    const int skip = chunk() * kChunkBytes - Source::misalignment(start);
    from_ = start + skip;
    bytes_left_ = Source::bytes_for(w.columns) - skip;
    const bool copies = row() < live_rows && Source::holder(w, first_row, row(), order) == row();
    chunks_left_ = copies ? layout.scale_chunks - chunk() : 0;
  }

  __device__ void fetch(uint32_t stage, int first_k) const {
    if constexpr (W::kHasScales) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const int at = (Source::byte_of(first_k) & -kChunkBytes) + i * kChunkBytes;
        if (i < chunks_left_) {
          ptx::copy_async_part(stage + to_ + i * kChunkBytes, from_ + at,
                               min(max(bytes_left_ - at, 0), kChunkBytes));
        }
      }
    }
  }

 private:
  __device__ static int row() { return threadIdx.x / kThreadsPerRow; }
  __device__ static int chunk() { return threadIdx.x % kThreadsPerRow; }

  const uint8_t* from_ = nullptr;
  uint32_t to_;
  int bytes_left_ = 0;
  int chunks_left_ = 0;
};

// fp32 scales land in the same places, but a thread copies just one, so no copy spans a row's end.
template <typename W, int Rows, int StageK, int Threads>
class FloatScaleLoader {
  using Source = ScaleRows<W>;
  static constexpr int kThreadsPerRow = Threads / Rows;
  static constexpr int kIdle = INT32_MIN;  // a flag would take a register
  static constexpr int kScales = ceil_div(StageK, W::kBlock);
  static_assert(kScales <= kThreadsPerRow && kChunkBytes % (kScales * Source::kBytes) == 0);

 public:
  __device__ explicit FloatScaleLoader(const Stage& /*layout*/) {}

  __device__ void aim(const Matrix& w, const Stage& layout, int batch, int first_row, int live_rows,
                      RowView order = {}) {
    const int row = threadIdx.x / kThreadsPerRow;
    const int index = threadIdx.x % kThreadsPerRow;
    const uint8_t* start = Source::start(w, batch, order.stored(first_row + row));
    from_ = start + index * Source::kBytes;
    to_ = layout.scales_offset + row * layout.scale_pitch + Source::misalignment(start) +
          index * Source::kBytes;
    const bool copies =
        index < kScales && row < live_rows && Source::holder(w, first_row, row, order) == row;
    end_k_ = copies ? static_cast<int>(w.columns) - index * W::kBlock : kIdle;
  }

  __device__ void fetch(uint32_t stage, int first_k) const {
    const int at = Source::byte_of(first_k);
    ptx::copy_word(stage + to_ + at % kChunkBytes, from_ + at, end_k_ != kIdle,
                   (first_k & -W::kBlock) >= end_k_);
  }

 private:
  const uint8_t* from_ = nullptr;
  uint32_t to_ = 0;
  int end_k_ = 0;
};

// All that a stage holds: Tokens of x and Rows of the weight, StageK columns at a time.
template <typename X, typename W, typename Mma, int Tokens, int Rows, int StageK, int Threads>
class StageLoader {
 public:
  static constexpr int kParts = 3;

  __device__ explicit StageLoader(const Stage& layout)
      : x_(0), codes_(layout.codes_offset), scales_(layout) {}

  // With no rows in `work`, fetches copy nothing.
  __device__ void aim(const LinearParams& params, const Stage& layout, const Work& work,
                      int first_k, RowView order = {}) {
    constexpr int kXBits = X::Element::kBits;
    constexpr int kCodeBits = W::Element::kBits;
    const auto k = static_cast<uint32_t>(params.w.columns);
    k_ = first_k;
    x_.aim(params.x.codes, work.batch, work.first_token, work.rows > 0 ? work.tokens : 0,
           k_ / 8 * kXBits, k / 8 * kXBits);
    codes_.aim(params.w.codes, work.batch, work.first_row, work.rows, k_ / 8 * kCodeBits,
               k / 8 * kCodeBits, order);
    scales_.aim(params.w, layout, work.batch, work.first_row, work.rows, order);
  }

  __device__ void fetch(uint32_t stage) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) fetch_part(stage, part);
  }

  // The same in kParts calls, in order.
  __device__ void fetch_part(uint32_t stage, int part) {
    if (part == 0) codes_.fetch(stage);
    if (part == 1) scales_.fetch(stage, k_);
    if (part == 2) {
      x_.fetch(stage);
      ptx::commit_copies();
      k_ += StageK;
    }
  }

  // The first column of the next fetch.
  __device__ int k() const { return k_; }

 private:
  RowLoader<typename Mma::XLayout, Tokens, Threads> x_;
  RowLoader<typename Mma::CodeLayout, Rows, Threads> codes_;
  std::conditional_t<W::Scale::kBits == 32, FloatScaleLoader<W, Rows, StageK, Threads>,
                     ScaleLoader<W, Rows, Threads>>
      scales_;
  uint32_t k_ = 0;
};

}  // namespace mxmm::cuda
