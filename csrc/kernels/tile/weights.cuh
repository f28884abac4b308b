// How weights reach the 16-bit product of large_tile.cuh. A class of them has:
//
//   start    begins to read; the predecessor has ended
//   fetch    adds its copies to those of a stage
//   prepare  readies the next step's weights, and says where the mma finds them after a barrier
#pragma once

#include "kernels/loader.cuh"
#include "kernels/warp/piece.cuh"
#include "ptx/shared.cuh"

namespace mxmm::cuda {

// Dense weights travel in the stages, after the tokens.
template <typename Layout, int Rows, int Threads>
class CopiedWeights {
 public:
  static constexpr float kFactor = 1;

  __device__ CopiedWeights(const Matrix& w, const Work& work, const Stage& layout,
                           const Ring& /*ring*/)
      : loader_(layout.codes_offset) {
    loader_.aim(w.codes, work.batch, work.first_row, work.rows, 0, static_cast<int>(w.columns) * 2);
  }
  __device__ void start() {}
  __device__ void fetch(uint32_t stage) { loader_.fetch(stage); }
  __device__ uint32_t prepare(uint32_t stage) { return stage; }

 private:
  RowLoader<Layout, Rows, Threads> loader_;
};

// A thread's pieces of the Rows x Columns of the stored weight that a step takes.
template <typename Format, typename Element, int Rows, int Columns, int Threads>
struct Share {
  using W = Format;
  using ThreadPiece = Piece<W, Element>;
  static constexpr int kRows = Rows;
  static constexpr int kThreadsPerRow = Columns / ThreadPiece::kColumns;
  static constexpr int kRowStep = Threads / kThreadsPerRow;
  static constexpr int kPieces = Rows / kRowStep;
  static_assert(kRowStep % 8 == 0 && Rows % kRowStep == 0);

  __device__ static int row() { return threadIdx.x / kThreadsPerRow; }
  __device__ static int column() { return threadIdx.x % kThreadsPerRow * ThreadPiece::kColumns; }

  // A piece that isn't `present` decodes to zeros.
  __device__ static ThreadPiece read(bool present, const uint8_t* codes, const uint8_t* scales) {
    ThreadPiece piece{};
    if (present) {
      if constexpr (ThreadPiece::kWords == 4) {
        piece.set(ptx::load_ahead(codes));
      } else {
#pragma unroll
        for (int i = 0; i < 3; ++i) piece.set(i, reinterpret_cast<const uint2*>(codes)[i]);
      }
      if constexpr (W::kHasScales)
        piece.scales = *reinterpret_cast<const typename ThreadPiece::ScaleBits*>(scales);
    }
    return piece;
  }
};

// The sum runs along the weight's rows: each step takes their next columns.
template <typename S>
class AlongRows {
  using W = typename S::W;
  static constexpr int kStageK = tile::kLargeStageK;

 public:
  using Share = S;

  __device__ AlongRows(const Matrix& w, const Work& work)
      : k_left_(static_cast<int>(w.columns) - S::column()) {
#pragma unroll
    for (int i = 0; i < S::kPieces; ++i) {
      // Rows past the end repeat the last one; nobody stores their sums.
      const int n = work.first_row + min(S::row() + i * S::kRowStep, work.rows - 1);
      codes_[i] = w.codes.row(work.batch, n) + S::column() * W::Element::kBits / 8;
      scales_[i] = w.scales.row(work.batch, n) + ScaleRows<W>::byte_of(S::column());
    }
  }

  __device__ void read(typename S::ThreadPiece (&pieces)[S::kPieces]) {
#pragma unroll
    for (int i = 0; i < S::kPieces; ++i) {
      pieces[i] = S::read(k_left_ > 0, codes_[i], scales_[i]);
      codes_[i] += kStageK * W::Element::kBits / 8;
      scales_[i] += ScaleRows<W>::byte_of(kStageK);
    }
    k_left_ -= kStageK;
  }

 private:
  const uint8_t* codes_[S::kPieces];
  const uint8_t* scales_[S::kPieces];
  int k_left_;
};

// The sum runs across them: each step takes the next rows, at the columns of the tile's outputs.
// Rows past the end are terms of the sum here, so they are zeros and never read.
template <typename S>
class AcrossRows {
  using W = typename S::W;

 public:
  using Share = S;

  __device__ AcrossRows(const Matrix& w, const Work& work)
      : w_(w), row_(S::row()), rows_(S::column() < work.rows ? static_cast<int>(w.rows) : 0) {
    const int column = work.first_row + S::column();
    codes_ = w.codes.row(work.batch, row_) + int64_t{column} * W::Element::kBits / 8;
    scales_ = w.scales.row(work.batch, 0) + ScaleRows<W>::byte_of(column);
  }

  __device__ void read(typename S::ThreadPiece (&pieces)[S::kPieces]) {
#pragma unroll
    for (auto& piece : pieces) {
      piece = S::read(row_ < rows_, codes_,
                      scales_ + ScaleRows<W>::index(w_, row_) * w_.scales.row_stride);
      codes_ += S::kRowStep * w_.codes.row_stride;
      row_ += S::kRowStep;
    }
  }

 private:
  const Matrix& w_;
  const uint8_t* codes_;
  const uint8_t* scales_;
  int row_;
  int rows_;
};

// Weights go through registers, a step ahead, to two buffers that follow the stages.
template <typename Reader, typename Layout>
class DecodedWeights {
  using S = typename Reader::Share;
  using ThreadPiece = typename S::ThreadPiece;

 public:
  static constexpr float kFactor = ThreadPiece::kFactor;

  __device__ DecodedWeights(const Matrix& w, const Work& work, const Stage& layout,
                            const Ring& ring)
      : reader_(w, work),
        buffers_(ring.end - layout.codes_offset, S::kRows * Layout::kRowBytes, 2),
        buffer_(buffers_.first),
        to_(layout.codes_offset + Layout::offset(S::row(), 2 * S::column())) {}

  __device__ void start() { reader_.read(pieces_); }
  __device__ void fetch(uint32_t /*stage*/) {}

  __device__ uint32_t prepare(uint32_t /*stage*/) {
    buffer_ = buffers_.after(buffer_);
#pragma unroll
    for (int i = 0; i < S::kPieces; ++i) {
#pragma unroll
      for (int index = 0; index < ThreadPiece::kColumns / 8; ++index) {
        ptx::store_shared(
            buffer_ + (to_ ^ index * kChunkBytes) + i * S::kRowStep * Layout::kRowBytes,
            pieces_[i].values(index));
      }
    }
    reader_.read(pieces_);
    return buffer_;
  }

 private:
  Reader reader_;
  Ring buffers_;
  uint32_t buffer_;
  uint32_t to_;
  ThreadPiece pieces_[S::kPieces];
};

}  // namespace mxmm::cuda
