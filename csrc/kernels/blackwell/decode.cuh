// The decode kernel on block-scaled tensor cores. It is decode/decode.cuh's, whose warp product and
// loader are replaced here for activations of type BlockScaled<X>.
#pragma once

#include "kernels/blackwell/native_mma.cuh"
#include "kernels/decode/decode.cuh"

namespace mxmm::cuda {

template <typename X>
struct BlockScaled : X {};

template <typename X, int Tokens, int StageK>
constexpr Stage kTokenScales = blackwell::token_scales(kInfo<X>, Tokens, StageK);

template <typename X, typename W, int Tokens, int Rows, int StageK>
class PackedMma<BlockScaled<X>, W, Tokens, Rows, StageK>
    : public NativeMma<X, W, Tokens, Rows, slab_k(W::Element::kBits), StageK> {
  using Base = NativeMma<X, W, Tokens, Rows, slab_k(W::Element::kBits), StageK>;
  using Source = ScaleRows<W>;
  static_assert(Base::kRuns == 2);

 public:
  __device__ PackedMma(const Stage& layout, int token, int row, int k)
      : Base(layout, token, row, k), row_(row + scaled_row()), first_scale_(Source::byte_of(k)) {}

  // Lanes past the last row or token take its scales. Their own were never copied, and what lies
  // there could pass for negative ones, which send the whole warp down the slow branch.
  __device__ void aim(const Matrix& w, const Stage& layout, const Work& work,
                      RowView /*as stored*/) {
    constexpr Stage kX = kTokenScales<X, Tokens, StageK>;
    const int row = min(row_, work.rows - 1);
    const int token = min(static_cast<int>(scaled_row()), work.tokens - 1);
    row_scales_ = layout.scales_offset + row * layout.scale_pitch + first_scale_ +
                  Source::misalignment(Source::start(w, work.batch, work.first_row + row));
    token_scales_ = layout.codes_offset + kX.scales_offset + token * kX.scale_pitch + first_scale_;
  }

  __device__ typename Base::Slab load(uint32_t stage, int stage_k) const {
    const uint32_t at = stage + Source::byte_of(stage_k) % kChunkBytes;
    return {stage, {load_misaligned(at + row_scales_), Base::load_scales(at + token_scales_)}};
  }

 private:
  // Reads only words that hold some of them.
  __device__ static typename Base::Scales load_misaligned(uint32_t at) {
    const auto word = [&](int byte) { return ptx::load_shared<uint32_t>((at + byte) & ~3U); };
    const uint32_t first = word(0);
    const uint32_t last = word(Base::kScaleBytes - 1);
    if constexpr (Base::kScaleBytes <= 4) {
      return __funnelshift_r(first, last, at * 8);
    } else {
      const uint32_t middle = word(4);
      return uint64_t{__funnelshift_r(middle, last, at * 8)} << 32 |
             __funnelshift_r(first, middle, at * 8);
    }
  }

  int row_, first_scale_;
  uint32_t row_scales_ = 0;
  uint32_t token_scales_ = 0;
};

// Adds x's scales to what a stage holds.
template <typename X, typename W, typename Mma, int Tokens, int Rows, int StageK, int Threads>
class StageLoader<BlockScaled<X>, W, Mma, Tokens, Rows, StageK, Threads>
    : public StageLoader<X, W, Mma, Tokens, Rows, StageK, Threads> {
  using Base = StageLoader<X, W, Mma, Tokens, Rows, StageK, Threads>;

 public:
  __device__ explicit StageLoader(const Stage& layout)
      : Base(layout), scales_(token_scales()), codes_offset_(layout.codes_offset) {}

  __device__ void aim(const LinearParams& params, const Stage& layout, const Work& work,
                      int first_k, RowView /*as stored*/) {
    Base::aim(params, layout, work, first_k);
    has_scales_ = X::Element::kBits < 8 || params.x.scales.data != nullptr;
    scales_.aim(params.x, token_scales(), work.batch, work.first_token,
                work.rows > 0 ? work.tokens : 0);
  }

  __device__ void fetch(uint32_t stage) {
    fetch_token_scales(stage);
    Base::fetch(stage);
  }

  __device__ void fetch_part(uint32_t stage, int part) {
    if (part == 0) fetch_token_scales(stage);
    Base::fetch_part(stage, part);
  }

 private:
  __device__ void fetch_token_scales(uint32_t stage) {
    constexpr int kWords = -token_scales().scales_offset / 4;
    static_assert(kWords <= Threads || X::Element::kBits < 8);
    if (has_scales_) {
      scales_.fetch(stage + codes_offset_, Base::k());
    } else if (threadIdx.x < kWords) {
      ptx::store_shared(stage + codes_offset_ - 4 * (threadIdx.x + 1), kUnitScales);
    }
  }

  __device__ static constexpr Stage token_scales() {
    constexpr Stage kX = kTokenScales<X, Tokens, StageK>;
    return kX;
  }

  ScaleLoader<X, Tokens, Threads> scales_;
  uint32_t codes_offset_;
  bool has_scales_ = true;
};

}  // namespace mxmm::cuda
