// The main loop for folded scales. The tensor cores keep the sums of a run of chunks, which are
// then carried over to registers, since they drop more of each product the larger a sum has grown.
#pragma once

#include <cstdint>

#include "kernels/hopper/consumer.cuh"

namespace mxmm::hopper {

// `take` leaves in the sums what it can't hold, and returns whether there is any such.
template <int Count>
struct Fp32Carry {
  float kept[Count] = {};

  __device__ __forceinline__ bool take(float* sums) {
#pragma unroll
    for (int i = 0; i < Count; ++i) kept[i] += sums[i];
    ptx::pin(kept);
    return false;
  }

  __device__ __forceinline__ void give_back(float* sums) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] += kept[i];
  }
};

// In half the registers: a word takes the upper halves of two sums, which keep the rest. Reading
// the second as the whole word would save 2% of the time, but let each token's bits depend on
// another's.
template <int Count>
struct Bf16Carry {
  uint32_t kept[Count / 2] = {};

  __device__ __forceinline__ bool take(float* sums) {
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      uint32_t& word = kept[i / 2];
      add(word, 1, &sums[i]);
      word = ptx::prmt(__float_as_uint(sums[i]), __float_as_uint(sums[i + 1]), 0x7632);
      add(word, -1, &sums[i]);
    }
    ptx::pin(kept);
    return true;
  }

  __device__ __forceinline__ void give_back(float* sums) const {
#pragma unroll
    for (int i = 0; i < Count; i += 2) add(kept[i / 2], 1, &sums[i]);
  }

 private:
  __device__ __forceinline__ static void add(uint32_t word, int sign, float* two) {
    const float first = __uint_as_float(word << 16);
    const float second = __uint_as_float(word & 0xffff0000);
    two[0] += sign > 0 ? first : -first;
    two[1] += sign > 0 ? second : -second;
  }
};

struct NoCarry {
  __device__ static bool take(float*) { return true; }
  __device__ static void give_back(float*) {}
};

template <typename C, typename Operand>
class LongRuns : Consumer<C> {
  using Base = Consumer<C>;
  using Base::x_, Base::w_, Base::release_w, Base::release_x;
  using Loaded = typename Operand::Loaded;
  // A lookup is two loads, one after the other, which take too long to wait for.
  static constexpr bool kLoadsAhead = C::kShape.table_bytes() > 0;

  template <typename Carry>
  struct State {
    int left;  // chunks in the segment
    int room;  // chunks in the run
    bool add = true;
    uint32_t last_x = 0;  // the barrier of the stage of x that was taken last; none yet
    Loaded loaded = {};
    Carry carry = {};
  };

 public:
  __device__ LongRuns(const Arguments& args, Rings<C>& rings)
      : Base(args, rings), run_chunks_(args.run_chunks) {}

  template <int Count>
  __device__ __forceinline__ void run(const Operand& operand, int chunks, float (&sums)[Count]) {
    using Carry =
        std::conditional_t<2 * Count <= kMostFp32CarryTokens, Fp32Carry<Count>, Bf16Carry<Count>>;
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] = 0;
    // Groups of a whole chunk are a few percent faster than those of half a one. But they take more
    // registers, and can stop only after an even number; see MainLoop::run_direct.
    if constexpr (!C::kIsWide) {
      if (chunks % 2 == 0) return run_with<Carry, true>(operand, chunks, sums);
    } else if constexpr (2 * Count == kWideTokens) {
      if (chunks % 2 == 0 && chunks <= run_chunks_)
        return run_with<NoCarry, true>(operand, chunks, sums);
    }
    run_with<Carry, false>(operand, chunks, sums);
  }

 private:
  template <typename Carry, bool WholeChunks, typename Sums>
  __device__ __forceinline__ void run_with(const Operand& operand, int chunks, Sums& sums) {
    State<Carry> state{chunks, run_chunks_};
    ptx::pin(sums);
    if constexpr (kLoadsAhead) begin_chunk(operand, 0, state.loaded);
    if constexpr (WholeChunks) {
      Fragments fragments[2] = {};
#pragma unroll 1
      while (state.left > 0) {
        whole_chunk<0>(operand, fragments[0], state, sums);
        whole_chunk<1>(operand, fragments[1], state, sums);
      }
      ptx::wait_for_wgmmas<0>();
      Base::end_lifetime(fragments[1]);
    } else {
      Fragments fragments = {};
#pragma unroll 1
      while (state.left > 0) {
        halved_chunk<0>(operand, fragments, state, sums);
        if (state.left == 0) break;
        halved_chunk<1>(operand, fragments, state, sums);
      }
      ptx::wait_for_wgmmas<0>();
      Base::end_lifetime(fragments, 2);
    }
    ptx::pin(sums);
    release_x(state.last_x, true);
    state.carry.give_back(sums);
    operand.scale_rows(sums);
#pragma unroll
    for (size_t i = 0; i < std::extent_v<Sums>; ++i) ptx::pin<WholeChunks>(sums[i]);
  }

  template <int I, typename Carry, typename Sums>
  __device__ __forceinline__ void whole_chunk(const Operand& operand, Fragments& fragments,
                                              State<Carry>& state, Sums& sums) {
    constexpr int kIndex = I % C::kStageChunks;
    if constexpr (!kLoadsAhead) begin_chunk(operand, kIndex, state.loaded);
    operand.load(w_.stage(), kIndex, 1, state.loaded);
    const uint32_t next = kLoadsAhead ? look_ahead(operand, kIndex, state) : 0;
    operand.decode(state.loaded, 0, fragments);
    operand.decode(state.loaded, 1, fragments);
    if (I == 1) rewrite(fragments, 0);
    ptx::pin(fragments.a);
    if (kLoadsAhead) operand.load(next, (I + 1) % C::kStageChunks, 0, state.loaded);
    if (I == 0) end_full_run(state, sums);
    x_.wait_until_full();
    Base::multiply(fragments, x_.stage(), state.add, sums);
    state.add = true;
    if (kIndex + 1 == C::kStageChunks) release_w();
    ptx::wait_for_wgmmas<1>();
    release_x(state.last_x, I > 0 || state.last_x != 0);
    end_chunk(state);
  }

  template <int I, typename Carry, typename Sums>
  __device__ __forceinline__ void halved_chunk(const Operand& operand, Fragments& fragments,
                                               State<Carry>& state, Sums& sums) {
    constexpr int kIndex = I % C::kStageChunks;
    uint32_t next = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!kLoadsAhead && half == 0) begin_chunk(operand, kIndex, state.loaded);
      if (!kLoadsAhead && half == 1) operand.load(w_.stage(), kIndex, 1, state.loaded);
      operand.decode(state.loaded, half, fragments);
      if (half == 1) rewrite(fragments, 2);
      ptx::pin(fragments.a[2 * half]), ptx::pin(fragments.a[2 * half + 1]);
      if (I == 0 && half == 0) end_full_run(state, sums);
      if (kLoadsAhead && half == 0) {
        operand.load(w_.stage(), kIndex, 1, state.loaded);
        next = look_ahead(operand, kIndex, state);
      }
      if (kLoadsAhead && half == 1) operand.load(next, (I + 1) % C::kStageChunks, 0, state.loaded);
      if (half == 0) x_.wait_until_full();
      Base::template multiply<2>(fragments, x_.stage(), state.add, sums, 2 * half);
      state.add = true;
      ptx::wait_for_wgmmas<1>();
      if (half == 0) release_x(state.last_x, I > 0 || state.last_x != 0);
    }
    if (kIndex + 1 == C::kStageChunks || state.left == 1) release_w();
    end_chunk(state);
  }

  // Consumer::end_lifetime can't help registers that were written in halves, as those of MXFP8 are.
  __device__ __forceinline__ static void rewrite(Fragments& fragments, int first_step) {
    if constexpr (C::kIsWide && C::W::Element::kBits == 8) {
#pragma unroll
      for (int i = 4 * first_step; i < 16; ++i) fragments.a[i / 4][i % 4] *= gridDim.y;  // 1
    }
  }

  __device__ __forceinline__ void begin_chunk(const Operand& operand, int index,
                                              Loaded& loaded) const {
    if (index == 0) w_.wait_until_full();
    operand.load_scales(w_.stage(), index, loaded.scales);
    operand.load(w_.stage(), index, 0, loaded);
  }

  // Loads the scales of the chunk after `index`, and returns its stage.
  template <typename Carry>
  __device__ __forceinline__ uint32_t look_ahead(const Operand& operand, int index,
                                                 State<Carry>& state) const {
    const int next = (index + 1) % C::kStageChunks;
    const uint32_t stage = next == 0 ? Base::await_next_w(state.left > 1) : w_.stage();
    operand.load_scales(stage, next, state.loaded.scales);
    return stage;
  }

  template <typename Carry>
  __device__ __forceinline__ void end_chunk(State<Carry>& state) {
    state.last_x = x_.empty();
    x_.advance();
    --state.left, --state.room;
  }

  // This comes after the next fragments are decoded, so that the tensor cores wait for nothing
  // else.
  template <typename Carry, typename Sums>
  __device__ __forceinline__ void end_full_run(State<Carry>& state, Sums& sums) const {
    if (std::is_same_v<Carry, NoCarry> || state.room > 0) return;
    ptx::wait_for_wgmmas<0>();
    ptx::pin(sums);
    state.add = state.carry.take(sums);
    ptx::pin(sums);
    state.room = run_chunks_;
  }

  int run_chunks_;
};

}  // namespace mxmm::hopper
