// A consumer warpgroup's sums of one segment: 64 rows by all the tile's tokens.
#pragma once

#include <cstdint>

#include "kernels/hopper/operand.cuh"
#include "ptx/cluster.cuh"

#ifndef LAB_SLICE
#define LAB_SLICE 64
#endif

namespace mxmm::hopper {

template <typename C, typename Operand>
class MainLoop {
  using Sums = float[C::kTokens / 2];

 public:
  __device__ MainLoop(Rings<C>& rings, int pair)
      : x_(rings.x),
        w_(rings.w),
        // Lane r tells block r of the pair that this warp has left a stage of x.
        to_peer_(ptx::cluster_address(threadIdx.x % pair, x_.full()) - x_.full()),
        tells_peer_(threadIdx.x % 32 < pair) {}

  __device__ void run(Operand& operand, int x_stages, Sums& sums) {
#pragma unroll
    for (float& sum : sums) sum = 0;
    if constexpr (C::kPromotes) {
      run_promoting(operand, x_stages, sums);
    } else {
      run_direct(operand, x_stages, sums);
    }
  }

 private:
  // The tensor cores keep the sums. Each chunk is decoded while the one before it is multiplied.
  __device__ void run_direct(Operand& operand, int left, Sums& sums) {
    // Dense weights need no decoding, and a stage of them is one chunk.
    constexpr int kInFlight = C::kStageChunks > 1 ? 1 : 0;
    Fragments fragments[2];
    uint32_t last_x = 0;  // the barrier of the stage of x that was taken last; none yet
    ptx::pin(sums);
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < C::kStageChunks; ++i) {
        // Stopping after an odd number would make ptxas fear for the fragments in flight, and wait
        // after every wgmma.
        if (i > 0 && i % C::kLeastChunks == 0 && left == 0) break;
        const int chunk = i % C::kXChunks;
        decode(operand, i, fragments[i % 2]);
        if (chunk == 0) x_.wait_until_full();
        multiply(fragments[i % 2], chunk * C::kChunkBytes, true, sums);
        ptx::wait_for_wgmmas<kInFlight>();
        if (chunk == 0) release_x(last_x, i > 0 || last_x != 0);
        if (chunk == C::kXChunks - 1) {
          last_x = x_.empty();
          x_.advance();
          --left;
        }
      }
      release_w();
    } while (left > 0);
    ptx::wait_for_wgmmas<0>();
    ptx::pin(sums);
    release_x(last_x, true);
  }

  // Each chunk is summed apart, a slice of the tokens at a time, and added to the sums under its
  // scales while the next slice is multiplied. Decoding is hidden behind the other warpgroups.
  __device__ void run_promoting(Operand& operand, int left, Sums& sums) {
    constexpr int kSlice = C::kTokens % LAB_SLICE == 0 ? LAB_SLICE : C::kTokens % 64 == 0 ? 64 : C::kTokens;
    constexpr int kSlices = C::kTokens / kSlice;
    constexpr int kParts = kSlice <= 64 && kSlices > 1 ? 2 : 1;
    float parts[kParts][kSlice / 2] = {};
#pragma unroll 1
    while (left > 0) {
#pragma unroll
      for (int i = 0; i < C::kStageChunks; ++i) {
        if (i > 0 && left == 0) break;
        Fragments fragments;
        decode(operand, i, fragments);
        x_.wait_until_full();
        --left;
#pragma unroll
        for (int slice = 0; slice < kSlices + kParts - 1; ++slice) {
          if (slice < kSlices) {
            multiply(fragments, slice * kSlice * kChunkRowBytes, false, parts[slice % kParts]);
          }
          const int done = slice - (kParts - 1);
          if (done < 0) continue;
          TokenScales<kSlice> token_scales;
          load_token_scales(done * kSlice, token_scales);
          if (slice < kSlices) {
            ptx::wait_for_wgmmas<kParts - 1>();
          } else {
            ptx::wait_for_wgmmas<0>();
          }
          if (!C::X::kHasScales && done == kSlices - 1) release_x(x_.empty(), true);
          promote(parts[done % kParts], done * kSlice, fragments.scale, token_scales, sums);
        }
        if (C::X::kHasScales) release_x(x_.empty(), true);
        x_.advance();
      }
      release_w();
    }
  }

  // Those of a lane's tokens in a slice.
  template <int Slice>
  using TokenScales = float4[Slice / 16];

  template <int Count>
  __device__ void load_token_scales(int first_token, float4 (&scales)[Count]) const {
#pragma unroll
    for (int j = 0; j < Count && C::X::kHasScales; ++j) {
      scales[j] = ptx::load_shared<float4>(x_.stage() + C::kChunkBytes + first_token * 4 + j * 64 +
                                           threadIdx.x % 4 * 16);
    }
  }

  template <int Count>
  __device__ void promote(float (&part)[Count], int first_token, const float (&row_scales)[2],
                          const float4 (&token_scales)[Count / 8], Sums& sums) const {
    ptx::pin(part);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      float& sum = sums[first_token / 2 + i];
      float scale = row_scales[i / 2 % 2];
      if constexpr (C::X::kHasScales) {
        const float4& v = token_scales[i / 8];
        scale *= i / 4 % 2 ? (i % 2 ? v.w : v.z) : (i % 2 ? v.y : v.x);
      }
      sum = C::W::kHasScales ? fmaf(part[i], scale, sum) : sum + part[i];
    }
    // Otherwise the additions sink below the next wgmmas, which then need new registers.
#pragma unroll
    for (int j = 0; j < Count; ++j) ptx::pin(reinterpret_cast<float (&)[1]>(sums[first_token / 2 + j]));
  }

  __device__ void decode(Operand& operand, int index, Fragments& fragments) const {
    if (index == 0) {
      w_.wait_until_full();
      operand.begin(w_.stage());
    }
    operand.decode(w_.stage(), index, fragments);
#pragma unroll
    for (auto& step : fragments.a) ptx::pin(step);
  }

  template <int Count>
  __device__ void multiply(const Fragments& fragments, int x_offset, bool add,
                           float (&sums)[Count]) const {
    const uint64_t tokens = ptx::describe_rows(x_.stage());
    ptx::begin_wgmmas();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      ptx::wgmma<typename C::Element>(sums, fragments.a[step],
                                      ptx::advance_rows(tokens, x_offset + 32 * step),
                                      add || step > 0);
    }
    ptx::commit_wgmmas();
  }

  __device__ void release_w() {
    ptx::arrive(w_.empty(), threadIdx.x % 32 == 0);
    w_.advance();
  }

  __device__ void release_x(uint32_t barrier, bool wanted) const {
    ptx::arrive_in_cluster(barrier + to_peer_, wanted && tells_peer_);
  }

  Ring &x_, &w_;
  uint32_t to_peer_;
  bool tells_peer_;
};

}  // namespace mxmm::hopper
