// How x, the scales and the codes reach the one-row kernel's lanes.
#pragma once

#include "kernels/decode_row/config.cuh"
#include "kernels/warp/piece.cuh"

namespace mxmm::cuda::row {

// Where x's 16 bytes number `octet` lie. Eight lanes read them together, 64 bytes apart.
__device__ __forceinline__ uint32_t x_offset(uint32_t octet) {
  return (octet ^ octet / 8 % 4) * kChunkBytes;
}

// x, after any norm, in the order in which codes unpack.
template <typename Element>
class RowOfX {
  static constexpr uint32_t kTurnBytes = kHalf * kChunkBytes;

 public:
  __device__ RowOfX(const RowConfig& config, uint32_t shared)
      : config_(config),
        shared_(shared),
        own_(shared + config.layout.x + x_offset(threadIdx.x) - threadIdx.x * kChunkBytes) {}

  __device__ bool is_normed() const { return config_.layout.norm_partials > 0; }

  __device__ void warm_l2() const {
    if (is_normed()) norm().warm_l2();
  }

  // With zeros to the end of the last slab.
  __device__ void fetch(const uint8_t* from) const {
    const uint32_t padded_bytes = config_.slabs * decode_row::kSlabK * 2;
#pragma unroll 1
    for (uint32_t at = threadIdx.x * kChunkBytes; at < padded_bytes; at += kTurnBytes) {
      ptx::copy_async(own_ + at, from + at, true, at >= bytes());
    }
    if (is_normed()) norm().copy_weight();
  }

  // The whole block calls, once each thread's own copies have arrived.
  __device__ void prepare() const {
    const auto store = [&](uint32_t at, const auto& values) {
      const auto octet = bit_cast<uint4>(values);
      uint32_t pairs[4] = {octet.x, octet.y, octet.z, octet.w};
      to_e2m1_order(pairs);
      ptx::store_shared(own_ + at, uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
    };
    if (is_normed()) {
      const uint32_t partials = shared_ + config_.layout.norm_partials;
      if (threadIdx.x < kHalf) norm().post(partials);
      __syncthreads();
      if (threadIdx.x < kHalf) norm().scale(partials, store);
    } else if (threadIdx.x < kHalf) {
#pragma unroll 1
      for (uint32_t at = threadIdx.x * kChunkBytes; at < bytes(); at += kTurnBytes) {
        store(at, ptx::load_shared<uint4>(own_ + at));
      }
    }
  }

 private:
  __device__ uint32_t bytes() const { return config_.pieces * 64; }
  __device__ SharedNorm<Element> norm() const {
    return {config_.fused.norm, own_ + threadIdx.x * kChunkBytes,
            shared_ + config_.layout.norm_weight};
  }

  const RowConfig& config_;
  uint32_t shared_;
  uint32_t own_;  // plus a byte of the row that is this thread's, gives its place
};

// A stripe is one run of rows in memory, or with gates and ups two. This is a thread's share of the
// codes or the scales of one, in aligned chunks.
struct Run {
  const uint8_t* from;
  uint32_t bytes;
  uint32_t index, threads;

  __device__ Run(const QuadView& view, const Work& work, RowView order)
      : from((threadIdx.x % 2 == 0 ? view.runs[0] : view.runs[1]) + view.offset(work)),
        bytes(static_cast<uint32_t>(work.rows) / kQuadRows * view.stride - view.padding +
              skew(from)),
        index(threadIdx.x % kHalf >> order.paired),
        threads(kHalf >> order.paired) {
    from -= skew(from);
  }

  __device__ static uint32_t skew(const uint8_t* at) {
    return reinterpret_cast<uintptr_t>(at) % kChunkBytes;
  }

  // Into L2; see prefetch_weights in decode.cuh.
  __device__ void prefetch(uint32_t most_bytes, uint32_t unused) const {
    const uint32_t at = index * 256;
    ptx::copy_async(unused + threadIdx.x * kChunkBytes, from + at,
                    at + kChunkBytes <= min(bytes, most_bytes), false);
  }

  __device__ void fetch(uint32_t to) const {
#pragma unroll 1
    for (uint32_t at = index * kChunkBytes; at < bytes; at += threads * kChunkBytes) {
      ptx::copy_async_part(to + at, from + at, static_cast<int>(min(bytes - at, kChunkBytes)));
    }
  }
};

// A lane's way through the stripe, and its four pieces of the weight at each turn.
template <typename W, typename Element>
class Quads {
 public:
  using LanePiece = Piece<W, Element>;
  static constexpr uint32_t kPieceScales = LanePiece::kColumns / W::kBlock;

  __device__ Quads(const RowConfig& config, const Work& work, uint32_t shared)
      : config_(config),
        own_(shared + threadIdx.x * kChunkBytes),
        quads_(static_cast<uint32_t>(work.rows) / kQuadRows),
        quad_(threadIdx.x / 4 * config.slabs_inverse >> 16),
        piece_(threadIdx.x - quad_ * 4 * config.slabs),
        codes_(ptx::keep(config.codes.runs[0] + config.codes.offset(work))) {
#pragma unroll
    for (uint32_t r = 0; r < kQuadRows; ++r) {
      const uint8_t* run = config.scales.runs[r % 2];
      scales_[r] = shared + config.scale_rows[r] + Run::skew(run + config.scales.offset(work));
    }
  }

  __device__ uint32_t piece() const { return piece_; }

  __device__ void advance() {
    quad_ += config_.turn_quads;
    piece_ += config_.turn_pieces;
    if (piece_ >= 4 * config_.slabs) piece_ -= 4 * config_.slabs, ++quad_;
  }

  // Codes past K are zeros.
  __device__ void fetch() const {
    const uint32_t at = quad_ * (config_.codes.stride / kChunkBytes) + piece_;
    const uint8_t* first = ptx::keep(codes_ + uint64_t{at} * kChunkBytes);
#pragma unroll
    for (int r = 0; r < kQuadRows; ++r) {
      ptx::copy_async(own_ + r * kThreads * kChunkBytes,
                      r == 0 ? first : first + config_.code_rows[r], quad_ < quads_,
                      piece_ >= config_.pieces);
    }
    ptx::commit_copies();
  }

  // Past K a row repeats its last scale, since zeros would not cancel the next row's NaN.
  __device__ void load(LanePiece (&pieces)[kQuadRows]) const {
    const uint32_t at = min(quad_, quads_ - 1) * config_.scales.stride +
                        min(piece_, config_.pieces - 1) * kPieceScales;
#pragma unroll
    for (int r = 0; r < kQuadRows; ++r) {
      pieces[r].scales = ptx::load_shared<typename LanePiece::ScaleBits>(scales_[r] + at);
    }
    ptx::wait_for_copies<0>();
#pragma unroll
    for (int r = 0; r < kQuadRows; ++r) {
      pieces[r].set(ptx::load_shared<uint4>(own_ + r * kThreads * kChunkBytes));
    }
  }

 private:
  const RowConfig& config_;
  uint32_t scales_[kQuadRows] = {};
  uint32_t own_, quads_, quad_, piece_;
  const uint8_t* codes_;
};

}  // namespace mxmm::cuda::row
