// Adds up a pass of the decode kernel and writes it out.
//
// A block's sums lie in shared memory as [k warp][token][row]. In a cluster each block finishes an
// equal share of the rows, and first receives every block's sums of them in its inbox, as
// [block][token][row]. A share never cuts a block of a packed output, so the last ones may lie past
// the pass. Nothing overlaps the end of a small problem, so whatever can be is loaded or
// worked out before the pass.
#pragma once

#include "kernels/decode/fused.cuh"
#include "kernels/packed_output.cuh"
#include "kernels/scheduler.cuh"
#include "plan/geometry.h"
#include "ptx/barrier.cuh"
#include "ptx/cluster.cuh"
#include "ptx/shared.cuh"

namespace mxmm::cuda {

template <typename X, int Tokens, int Rows>
class Reducer {
  static constexpr int kWarps = decode::k_warps(Rows);
  static constexpr bool kFuses = fuses(Tokens, X::kId);

 public:
  static constexpr int kPitch = sums_pitch_bytes(Rows);

  __device__ Reducer(uint32_t inbox, int split_log2, int shares_log2)
      : barrier_(inbox),
        split_log2_(ptx::kHasClusters ? split_log2 : 0),
        shares_log2_(ptx::kHasClusters ? shares_log2 : 0) {
    if constexpr (ptx::kHasClusters) {
      if (split_log2 == 0) return;
      if (threadIdx.x == 0) {
        ptx::init_barrier(barrier_, 1);
        ptx::publish_barriers();
      }
      ptx::arrive_at_cluster();
    }
  }

  // Waits until every block of the cluster can receive.
  __device__ void meet(int tokens) const {
    if constexpr (ptx::kHasClusters) {
      if (split_log2_ == 0) return;
      __syncthreads();  // the cluster's arrival is relaxed, so this orders the set-up for our own
                        // threads
      ptx::wait_for_cluster();
      const int rows = rank() >> shares_log2_ == 0 ? share() << split_log2_ : 0;
      if (threadIdx.x == 0) ptx::expect_bytes(barrier_, tokens * rows * 4);
    }
  }

  __device__ int rank() const { return blockIdx.x & ((1 << split_log2_) - 1); }

  __device__ void aim(const LinearParams& params, const Fused& fused, const Work& pass) {
    out_ = output_address(params.out, pass.batch, pass.first_token + token(),
                          (pass.first_row + row()) >> (kFuses ? fused.output_shift : 0));
  }

  __device__ void load_terms(const LinearParams& params, const Fused& fused, RowView order,
                             const Work& pass) {
    if (row() < pass.rows && token() < pass.tokens) {
      column_ = OutputColumn(params, pass.batch, order.stored(pass.first_row + row()));
      first_token_scale_ = params.x.global(pass.batch, pass.first_token + token());
      if (kFuses && fused.ending == Ending::kResidual) first_c_ = residual(params, pass, token());
    }
  }

  __device__ void finish(const LinearParams& params, const Fused& fused, const Work& pass,
                         uint32_t sums, float factor) const {
    if constexpr (ptx::kHasClusters) {
      if (split_log2_ > 0) exchange(sums, pass.tokens);
    }
    if (fused.ending != Ending::kPlain) {
      write_otherwise(params, fused, pass, sums, factor);
      __syncwarp();  // lets ptxas keep the ring in uniform registers
      return;
    }
    uint8_t* to = out_;
    const auto store = [&](int, float value) {
      store_output(params.out.format, to, value);
      to += token_step() * params.out.codes.row_stride;
    };
    // Each kind of sum gets a loop without choices.
    if (split_log2_ > 0) {
      for_each_token(
          params, pass, factor, [&](int m) { return sum_of_blocks(pass.tokens, m); }, store);
    } else {
      for_each_token(
          params, pass, factor, [&](int m) { return sum_of_warps(sums, pass.tokens, m); }, store);
    }
  }

 private:
  // A thread keeps one row, and the tokens are dealt to the threads that share it.
  __device__ int share() const { return Rows >> shares_log2_; }
  __device__ int row() const { return rank() * share() + (threadIdx.x & (share() - 1)); }
  __device__ int token() const { return (threadIdx.x << shares_log2_) / Rows; }
  __device__ int token_step() const { return kWarps << shares_log2_; }
  __device__ uint32_t inbox() const { return barrier_ + decode::kInboxHeaderBytes; }

  template <typename SumOfToken, typename Action>
  __device__ void for_each_token(const LinearParams& params, const Work& pass, float factor,
                                 const SumOfToken& sum, const Action& action) const {
    const int end = row() < pass.rows ? pass.tokens : 0;
    float token_scale = first_token_scale_;
#pragma unroll 1
    for (int m = token(); m < end;) {
      action(m, column_.finish(params, sum(m) * factor, token_scale));
      m += token_step();
      if (Tokens == kWarps) break;
      if (params.x.has_row_scales() && m < end) {
        token_scale = params.x.global(pass.batch, pass.first_token + m);
      }
    }
  }

  __device__ float sum_of(uint32_t sums, int tokens, int m) const {
    return split_log2_ > 0 ? sum_of_blocks(tokens, m) : sum_of_warps(sums, tokens, m);
  }

  __device__ void write_otherwise(const LinearParams& params, const Fused& fused, const Work& pass,
                                  uint32_t sums, float factor) const {
    if constexpr (kFuses) {
      if (fused.ending == Ending::kResidual) return write_added(params, pass, sums, factor);
      if (fused.ending == Ending::kActivation)
        return write_activated(params, fused.activation, pass, sums, factor);
    }
    write_with_options(params, pass, sums, factor);
  }

  __device__ uint32_t residual(const LinearParams& params, const Work& pass, int m) const {
    return *reinterpret_cast<const uint16_t*>(
        output_address(params.c, pass.batch, pass.first_token + m, pass.first_row + row()));
  }

  // Each token's residual is on its way while the one before is written.
  __device__ void write_added(const LinearParams& params, const Work& pass, uint32_t sums,
                              float factor) const {
    const int end = row() < pass.rows ? pass.tokens : 0;
    uint8_t* to = out_;
    uint32_t c = first_c_;
#pragma unroll 1
    for (int m = token(); m < end; m += token_step()) {
      const bool has_next = Tokens > kWarps && m + token_step() < end;
      const uint32_t next = has_next ? residual(params, pass, m + token_step()) : 0;
      const float value = column_.finish(params, sum_of(sums, pass.tokens, m) * factor, 1);
      store_output(X::kId, to, __fadd_rn(unpack<typename X::Element>(c, 0), value));
      if (!has_next) break;
      to += token_step() * params.out.codes.row_stride;
      c = next;
    }
  }

  __device__ void write_activated(const LinearParams& params, const Activation& activation,
                                  const Work& pass, uint32_t sums, float factor) const {
    const bool has_ups = activation.gates != Gates::kAll;
    const int end = row() < pass.rows ? pass.tokens : 0;
    uint8_t* to = out_;
#pragma unroll 1
    for (int m = token(); __any_sync(kWholeWarp, m < end); m += token_step()) {
      const float sum = m < end ? sum_of(sums, pass.tokens, m) : 0;
      const float value = column_.finish(params, sum * factor, 1);
      const float result = activate_in_warp<X>(activation, has_ups, value);
      if (m < end && (!has_ups || threadIdx.x % 2 == 0)) store_output(X::kId, to, result);
      if (Tokens == kWarps) break;
      to += token_step() * params.out.codes.row_stride;
    }
  }

  // Where a thread has several tokens, outputs that are to be packed first replace their sums, and
  // each thread then packs a run of them.
  __device__ void write_with_options(const LinearParams& params, const Work& pass, uint32_t sums,
                                     float factor) const {
    constexpr int kRun = Tokens == kWarps ? 1 : std::max(Tokens / kWarps, 8);
    const bool splits = split_log2_ > 0;
    const auto slot = [&](int m, int row) {
      return (splits ? inbox() + m * share() * 4 : sums + m * kPitch) + (row & (share() - 1)) * 4;
    };
    const uint32_t thread = ptx::keep(threadIdx.x);
    const int run_token = (thread * kRun << shares_log2_) / Rows;
    const int run_row = rank() * share() + (thread * kRun & (share() - 1));
    const bool has_run = run_token < pass.tokens && run_row < pass.rows;
    const float global = has_run ? params.out.global(pass.batch, pass.first_token + run_token) : 1;
    const bool packs_runs = kRun > 1 && is_packed_output(params.out.format);
    const auto sum = [&](int m) { return sum_of(sums, pass.tokens, m); };
    for_each_token(params, pass, factor, sum, [&](int m, float value) {
      const int token = pass.first_token + m;
      const int column = pass.first_row + row();
      if constexpr (kRun == 1) {
        write_output(params, pass.batch, token, column, value, global);
      } else if (value = with_c(params, pass.batch, token, column, value); packs_runs) {
        ptx::store_shared(slot(m, thread), value);
      } else {
        store_output(params.out.format, output_address(params.out, pass.batch, token, column),
                     value);
      }
    });
    if constexpr (kRun > 1) {
      if (!packs_runs) return;
      __syncthreads();
      const uint32_t run = slot(min(run_token, pass.tokens - 1), run_row);
      pack_outputs<kRun>(params.out, pass.batch, pass.first_token + run_token,
                         pass.first_row + run_row, has_run, global,
                         [&](int i) { return run + 4 * i; });
    }
  }

  __device__ static float sum_of_warps(uint32_t sums, int tokens, int m) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      sum += ptx::load_shared<float>(sums + (i * tokens + m) * kPitch + threadIdx.x % Rows * 4);
    }
    return sum;
  }

  __device__ float sum_of_blocks(int tokens, int m) const {
    const int slice_bytes = tokens * share() * 4;
    const uint32_t at = inbox() + (m * share() + (threadIdx.x & (share() - 1))) * 4;
    float sum = ptx::load_shared<float>(at) + ptx::load_shared<float>(at + slice_bytes);
#pragma unroll 1
    for (int i = 2; i < 1 << split_log2_; ++i) sum += ptx::load_shared<float>(at + i * slice_bytes);
    return sum;
  }

  __device__ void exchange(uint32_t sums, int tokens) const {
    constexpr int kThreadsPerToken = Rows / 4;
    const int row = threadIdx.x % kThreadsPerToken * 4;
#pragma unroll
    for (int first = 0; first < Tokens; first += decode::kWarps * 32 / kThreadsPerToken) {
      const int m = first + threadIdx.x / kThreadsPerToken;
      if (m >= tokens) break;
      float4 sum{};
#pragma unroll
      for (int i = 0; i < kWarps; ++i) {
        const auto part = ptx::load_shared<float4>(sums + (i * tokens + m) * kPitch + row * 4);
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      ptx::send((row << shares_log2_) / Rows,
                inbox() + ((rank() * tokens + m) * share() + (row & (share() - 1))) * 4, barrier_,
                sum);
    }
    ptx::wait_for_bytes(barrier_);
  }

  uint32_t barrier_;
  int split_log2_, shares_log2_;
  uint8_t* out_ = nullptr;
  OutputColumn column_;
  float first_token_scale_ = 1.0F;
  uint32_t first_c_ = 0;
};

}  // namespace mxmm::cuda
