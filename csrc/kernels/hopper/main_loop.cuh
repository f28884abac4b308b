// A consumer warpgroup's sums of one segment: 64 rows by all the tile's tokens.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/hopper/consumer.cuh"

namespace mxmm::hopper {

template <typename C, typename Operand>
class MainLoop : Consumer<C> {
  using Base = Consumer<C>;
  using Base::x_, Base::w_, Base::release_w, Base::release_x, Base::multiply;
  static constexpr bool kLoadsAhead = C::kShape.reordered;

 public:
  __device__ MainLoop(const Arguments& args, Rings<C>& rings)
      : Base(args, rings), keeps_sums_(args.run_chunks > kRunChunks) {}

  template <int Count>
  __device__ __forceinline__ void run(Operand& operand, int x_stages, float (&sums)[Count]) {
    // Fewer, wider wgmmas cost less, but 128 tokens are all that there are registers for.
    constexpr int kSlices = Count > 64 ? 2 : 1;
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] = 0;
    if constexpr (C::kShape.may_keep_sums() && std::is_same_v<typename C::X, Fp8> &&
                  2 * Count == kWideTokens) {
      if (keeps_sums_) {
        float kept[Count] = {};
        run_direct(operand, x_stages, kept);
#pragma unroll
        for (int i = 0; i < Count; ++i) sums[i] = kept[i] + 0.0F;  // see run_narrowest
        return;
      }
    }
    if constexpr (!C::kPromotes || C::kRescales) {
      run_direct(operand, x_stages, sums);
    } else if constexpr (C::kLeastChunks == 2) {
      run_promoting_stages<kSlices, 2 * Count / kSlices>(operand, x_stages, sums);
    } else {
      run_promoting<kSlices, 2 * Count / kSlices>(operand, x_stages, sums);
    }
  }

 private:
  // The tensor cores keep the sums. Each chunk is decoded while the one before it is multiplied.
  template <int Count>
  __device__ __forceinline__ void run_direct(Operand& operand, int left, float (&sums)[Count]) {
    // Dense weights need no decoding, and a stage of them is one chunk.
    constexpr int kInFlight = C::kStageChunks > 1 ? 1 : 0;
    Fragments fragments[2] = {};
    uint32_t last_x = 0;  // the barrier of the stage of x that was taken last; none yet
    [[maybe_unused]] float unit = 1;
    ptx::pin(sums);
    if constexpr (kLoadsAhead) {
      w_.wait_until_full();
      operand.load_ahead(w_.stage(), 0);
    }
#pragma unroll 1
    while (left > 0) {
#pragma unroll
      for (int i = 0; i < C::kStageChunks; ++i) {
        // Stopping after an odd number would make ptxas fear for the fragments in flight, and wait
        // after every wgmma.
        if (i > 0 && i % C::kLeastChunks == 0 && left == 0) break;
        const int chunk = i % C::kXChunks;
        decode(operand, i, fragments[i % 2]);
        if constexpr (kLoadsAhead) load_after(operand, i, left > 1);
        if (chunk == 0) x_.wait_until_full();
        if constexpr (C::kRescales) {
          if (i == 0) change_unit(unit, Operand::scale(fragments[0], 0), sums);
        }
        multiply(fragments[i % 2], x_.stage() + chunk * C::kChunkBytes, true, sums);
        ptx::wait_for_wgmmas<kInFlight>();
        if (chunk == 0) release_x(last_x, i > 0 || last_x != 0);
        if (chunk == C::kXChunks - 1) {
          last_x = x_.empty();
          x_.advance();
          --left;
        }
      }
      release_w();
    }
    ptx::wait_for_wgmmas<0>();
    ptx::pin(sums);
    if constexpr (kInFlight > 0) Base::end_lifetime(fragments[1]);
    release_x(last_x, true);
    if constexpr (C::kRescales) scale_sums(unit, sums);
  }

  // Sums are kept in units of a stage's fp32 scale, and brought from one to the next while the
  // other warpgroup has the tensor cores. The scale's power of two goes to the codes, so that no
  // ratio can overflow, and so scales that are powers of two cost nothing.
  template <int Count>
  __device__ __forceinline__ static void change_unit(float& unit, float next,
                                                     float (&sums)[Count]) {
    // Rounded to nearest but for rare ties, without the call that a true division brings.
    const float inverse = __fdividef(1, next);
    const float ratio = fmaf(fmaf(-(unit * inverse), next, unit), inverse, unit * inverse);
    if (__all_sync(~0U, next == unit)) return;
    unit = next;
    ptx::wait_for_wgmmas<0>();
    scale_sums(ratio, sums);
  }

  template <int Count>
  __device__ __forceinline__ static void scale_sums(float factor, float (&sums)[Count]) {
    ptx::pin(sums);
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] *= factor;
    ptx::pin(sums);
  }

  // Each chunk is summed apart, a slice of the tokens at a time, and added to the sums under its
  // scales. A warpgroup decodes the next chunk while it waits, and adds while the other one waits.
  template <int Slices, int SliceTokens>
  __device__ __forceinline__ void run_promoting(Operand& operand, int left, float* sums) {
    Fragments fragments[2];
    float part[SliceTokens / 2] = {};
    w_.wait_until_full();
    typename Operand::Loaded loaded{};
    operand.decode_half(w_.stage(), 0, 0, loaded, fragments[0]);
    operand.decode_half(w_.stage(), 0, 1, loaded, fragments[0]);
    x_.wait_until_full();
    // The last chunk has code of its own. Were decoding optional, the old fragments would seem to
    // be in use, and there are no other registers to decode in.
#pragma unroll 1
    while (true) {
      if (--left == 0) return promoted_chunk<Slices, 0, false>(operand, fragments, part, sums);
      promoted_chunk<Slices, 0, true>(operand, fragments, part, sums);
      if (--left == 0) return promoted_chunk<Slices, 1, false>(operand, fragments, part, sums);
      promoted_chunk<Slices, 1, true>(operand, fragments, part, sums);
    }
  }

  template <int Slices, int I, bool HasNext, int Count>
  __device__ __forceinline__ void promoted_chunk(Operand& operand, Fragments (&fragments)[2],
                                                 float (&part)[Count], float* sums) {
    constexpr int kSliceTokens = 2 * Count;
    constexpr int kNext = (I + 1) % C::kStageChunks;
    typename Operand::Loaded loaded;
    const Ring x = x_;
    x_.advance();
#pragma unroll
    for (int slice = 0; slice < Slices; ++slice) {
      multiply(fragments[I], x.stage() + slice * kSliceTokens * kChunkRowBytes, false, part);
      if (slice == 0 && (kNext == 0 || !HasNext)) release_w();
      if constexpr (HasNext) {
        if (slice == 0 && kNext == 0) w_.wait_until_full();
        // As a branch, this wait also keeps ptxas from decoding between the wgmmas.
        if (slice == Slices - 1) x_.wait_until_full();
#pragma unroll
        for (int half = slice; half < 2; half += Slices) {
          operand.decode_half(w_.stage(), kNext, half, loaded, fragments[1 - I]);
        }
      }
      float scales[2] = {Operand::scale(fragments[I], 0), Operand::scale(fragments[I], 1)};
      float4 token_scales[kSliceTokens / 16];
      load_token_scales(x.stage(), slice, scales, token_scales);
      ptx::wait_for_wgmmas<0>();
      if (slice == Slices - 1) release_x(x.empty(), true);
      promote(part, scales, token_scales, &sums[slice * kSliceTokens / 2]);
    }
  }

  // The same where a scale covers both chunks of a weight stage, so that they are summed together.
  // Each chunk is decoded while only the other one is being multiplied.
  template <int Slices, int SliceTokens>
  __device__ __forceinline__ void run_promoting_stages(Operand& operand, int left, float* sums) {
    Fragments fragments[2];
    float part[SliceTokens / 2] = {};
    decode(operand, 0, fragments[0]);
#pragma unroll 1
    do {
      left -= 2;
      const Ring first = x_;
      x_.advance();
      float scales[2];
#pragma unroll
      for (int slice = 0; slice < Slices; ++slice) {
        const int offset = slice * SliceTokens * kChunkRowBytes;
        if (slice == 0) first.wait_until_full();
        multiply(fragments[0], first.stage() + offset, false, part);
        if (slice == 0) {
          x_.wait_until_full();  // before decoding; see promoted_chunk
          decode(operand, 1, fragments[1]);
          scales[0] = Operand::scale(fragments[1], 0), scales[1] = Operand::scale(fragments[1], 1);
        }
        multiply(fragments[1], x_.stage() + offset, true, part);
        if (slice == 0) release_w();
        if (slice == Slices - 1) {
          ptx::wait_for_wgmmas<1>();
          release_x(first.empty(), true);
          if (left > 0) decode(operand, 0, fragments[0]);
        }
        ptx::wait_for_wgmmas<0>();
        if (slice == Slices - 1) release_x(x_.empty(), true);
        promote(part, scales, {}, &sums[slice * SliceTokens / 2]);
      }
      x_.advance();
    } while (left > 0);
  }

  template <int Count>
  __device__ static void load_token_scales(uint32_t stage, int slice, float (&row_scales)[2],
                                           float4 (&to)[Count]) {
    const uint32_t all = stage + C::kChunkBytes;
    if constexpr (C::kSwapped) {
      static_assert(16 * Count == C::X::kBlockRows);
      const auto scale = ptx::load_shared<float>(all + 4 * slice);
      row_scales[0] *= scale, row_scales[1] *= scale;
    } else if constexpr (C::X::kHasScales) {
#pragma unroll
      for (int j = 0; j < Count; ++j) {
        to[j] = ptx::load_shared<float4>(all + (slice * Count + j) * 64 + threadIdx.x % 4 * 16);
      }
    }
  }

  template <int Count>
  __device__ static void promote(float (&part)[Count], const float (&row_scales)[2],
                                 const float4 (&token_scales)[Count / 8], float* sums) {
    ptx::pin(part);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      float scale = row_scales[i / 2 % 2];
      if constexpr (C::X::kHasScales && !C::kSwapped) {
        const float4& v = token_scales[i / 8];
        scale *= i / 4 % 2 ? (i % 2 ? v.w : v.z) : (i % 2 ? v.y : v.x);
      }
      sums[i] =
          C::W::kHasScales || C::X::kHasScales ? fmaf(part[i], scale, sums[i]) : sums[i] + part[i];
      // Otherwise the additions sink below the next wgmmas, which then need new registers.
      ptx::pin(sums[i]);
    }
  }

  __device__ void load_after(Operand& operand, int index, bool has_next_stage) const {
    if (index + 1 < C::kStageChunks) return operand.load_ahead(w_.stage(), index + 1);
    operand.load_ahead(Base::await_next_w(has_next_stage), 0);
  }

  __device__ void decode(Operand& operand, int index, Fragments& fragments) const {
    if (index == 0 && !kLoadsAhead) w_.wait_until_full();
    operand.decode(w_.stage(), index, fragments);
    ptx::pin(fragments.a);
  }

  bool keeps_sums_;
};

}  // namespace mxmm::hopper
