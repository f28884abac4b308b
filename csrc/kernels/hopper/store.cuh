// A consumer warpgroup's sums leave its registers in one of three ways.
#pragma once

#include <cstdint>

#include "kernels/hopper/gather.cuh"
#include "kernels/hopper/operands/operand.cuh"
#include "kernels/hopper/patch.cuh"
#include "ptx/tensor_copy.cuh"

namespace mxmm::hopper {

template <typename C, typename Operand>
class Store {
  using Sums = float[C::kTokens / 2];
  static constexpr int kPatchTokens = C::kPatchTokens;
  using Turned = Patch<kPatchTokens>;
  static_assert(!C::kSwapped || kPatchTokens == kGroupRows);
  static_assert(!C::kSwapped || !C::kMayHalveSums, "copy_last_box can't turn a box");

 public:
  __device__ static void run(const Arguments& args, uint32_t shared, const Ticket<C>& ticket,
                             Sums& sums) {
    if (!C::kSwapped && ticket.slot != kNoSlot) {
      as_partial_sums(args, ticket, sums);
      return;
    }
    const uint32_t boxes = shared + args.layout.out_offset + warpgroup() * C::kOutBytes;
    if (!args.has_out_map) {
      in_patches(args, boxes, ticket, sums);
      return;
    }
    in_boxes(args, boxes, ticket, sums);
    if (args.cuts_boxes) copy_last_box(args.params, boxes, ticket);
  }

  // Shared memory must outlast the copy engine's reads.
  __device__ static void drain() {
    if (leads()) ptx::wait_for_box_reads<0>();
  }

 private:
  __device__ static int warpgroup() { return threadIdx.x / ptx::kWarpgroupThreads; }
  __device__ static bool leads() { return threadIdx.x % ptx::kWarpgroupThreads == 0; }
  __device__ static int row(int which) { return output_row(Operand::kOrder, threadIdx.x, which); }
  __device__ static int token() { return threadIdx.x % 4 * 2; }

  // A zero that the compiler can't see through. Added to the thread and to the address of the
  // params, it keeps what follows from them from being worked out early, and held through every
  // main loop.
  __device__ static int hidden_zero(const Ticket<C>& ticket) {
    return ptx::load_shared<int>(__cvta_generic_to_shared(&ticket.slot)) - kNoSlot;
  }

  // As [slot][8 tokens][thread], so that every store is contiguous; sum_partials sorts them.
  __device__ static void as_partial_sums(const Arguments& args, const Ticket<C>& ticket,
                                         const Sums& sums) {
    float4* to = args.partial_sums + ticket.slot * (C::kTokens / 8 * kConsumers) + threadIdx.x;
    const int tokens = ticket.work.tokens;
#pragma unroll
    for (int j = 0; j < C::kTokens / 8; ++j) {
      const auto sum = [&](int i) { return sums[4 * j + i] * Operand::kFactor; };
      if (8 * j < tokens) {
        to[j * kConsumers] = {sum(0), sum(1), sum(2), sum(3)};
      }
    }
  }

  // Applies the global scales and the bias to a lane's sums for tokens 8j to 8j + 7.
  class Finisher {
   public:
    __device__ explicit Finisher(const Ticket<C>& ticket) : ticket_(ticket) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        scales_[r] = ticket.row_scales[row(r)];
        biases_[r] = C::kSwapped ? 0 : ticket.biases[row(r)];
      }
    }

    __device__ float2 token_scales(int j) const { return of_tokens(ticket_.token_scales, j); }

    __device__ float4 operator()(const Sums& sums, int j) const {
      return (*this)(sums, j, token_scales(j));
    }

    __device__ float4 operator()(const Sums& sums, int j, const float2& scales) const {
      const auto value = [&](int i) {
        float bias = biases_[i / 2];
        if constexpr (C::kSwapped)
          bias = i % 2 ? of_tokens(ticket_.biases, j).y : of_tokens(ticket_.biases, j).x;
        return cuda::finish_sum(sums[4 * j + i], scales_[i / 2], i % 2 ? scales.y : scales.x, bias);
      };
      return {value(0), value(1), value(2), value(3)};
    }

   private:
    __device__ static float2 of_tokens(const float* all, int j) {
      return *reinterpret_cast<const float2*>(all + 8 * j + token());
    }

    const Ticket<C>& ticket_;
    float scales_[2], biases_[2];
  };

  __device__ static void in_patches(const Arguments& args, uint32_t values, const Ticket<C>& ticket,
                                    const Sums& sums) {
    const Finisher finish(ticket);
    const cuda::Work& work = ticket.work;
#pragma unroll 1
    for (int first = 0; first < work.tokens; first += kPatchTokens) {
      const int zero = hidden_zero(ticket);
      const uint32_t thread = (threadIdx.x + zero) % ptx::kWarpgroupThreads;
      const int first_row = work.first_row + warpgroup() * kGroupRows;
      const int rows = work.rows - warpgroup() * kGroupRows;
      const int first_token = work.first_token + first;
      const int tokens = work.tokens - first;
      const Turned patch =
          C::kSwapped ? Turned{values, thread, work.batch, first_row, first_token, rows, tokens}
                      : Turned{values, thread, work.batch, first_token, first_row, tokens, rows};
      const LinearParams& params = (&args.params)[zero];
      const auto addends = patch.load_addends(params.c, args.has_vectors);
      ptx::meet_threads(warpgroup());  // the last patch has been read
      // Registers can't be indexed, so each patch has its own copy of these few instructions.
#pragma unroll
      for (int j = 0; j < C::kTokens / 8; j += kPatchTokens / 8) {
        if (8 * j == first) fill(patch, finish, sums, j);
      }
      if constexpr (C::kGates) {
        if (args.gates) {
          patch.template write_gated<typename C::Element>(params.out, (&args.activation)[zero],
                                                          warpgroup());
          continue;
        }
      }
      if (args.has_vectors) {
        patch.write_vectors(params, warpgroup(), addends);
      } else {
        patch.write(params, warpgroup());
      }
    }
  }

  __device__ static void fill(const Turned& patch, const Finisher& finish, const Sums& sums,
                              int first_j) {
    const auto offset = [](int token, int row) {
      return Turned::offset(C::kSwapped ? row * kGroupRows + token : token * kGroupRows + row);
    };
    const int second_row = output_row(Operand::kOrder, 0, 1);
    const uint32_t own = offset(patch.thread % 4 * 2, output_row(Operand::kOrder, patch.thread, 0));
    const auto exists = [&](int j) { return first_j + j < C::kTokens / 8; };
    // All loads come first, since the compiler can't move one above a store.
    float2 scales[kPatchTokens / 8];
#pragma unroll
    for (int j = 0; j < kPatchTokens / 8 && exists(j); ++j)
      scales[j] = finish.token_scales(first_j + j);
#pragma unroll
    for (int j = 0; j < kPatchTokens / 8 && exists(j); ++j) {
      const float4 v = finish(sums, first_j + j, scales[j]);
      const float values[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t at = own ^ offset(i % 2, i / 2 * second_row);
        ptx::store_shared(
            patch.values + (C::kSwapped ? at ^ offset(8 * j, 0) : at + offset(8 * j, 0)),
            values[i]);
      }
    }
  }

  // Through two swizzled boxes in turn, which the copy engine stores while the warpgroup goes on.
  __device__ static void in_boxes(const Arguments& args, uint32_t boxes, const Ticket<C>& ticket,
                                  const Sums& sums) {
    const Finisher finish(ticket);
    const bool cuts = args.cuts_boxes;
    const int batch = args.params.grouped() ? 0 : ticket.work.batch;
    const int tokens = ticket.work.tokens;
    const int first_row = ticket.work.first_row + warpgroup() * kGroupRows;
    const int first_token = ticket.work.first_token;
#pragma unroll
    for (int i = 0; i < C::kTokens / C::kOutBoxTokens; ++i) {
      if (i > 0 && i * C::kOutBoxTokens >= tokens) break;
      const uint32_t box = boxes + i % C::kOutBoxes * C::kOutBoxBytes;
      float4 values[C::kOutBoxTokens / 8];
#pragma unroll
      for (int j = 0; j < C::kOutBoxTokens / 8; ++j)
        values[j] = finish(sums, i * C::kOutBoxTokens / 8 + j);
      uint4 pairs[C::kOutBoxTokens / 16];
      if (args.params.out.format == Format::kBf16) {
        narrow<Format::kBf16>(values, pairs);
      } else {
        narrow<Format::kFp16>(values, pairs);
      }
      if (i == 0) drain();
      if (i >= C::kOutBoxes && leads()) ptx::wait_for_box_reads<C::kOutBoxes - 1>();
      if (i == 0 || i >= C::kOutBoxes) ptx::meet_threads(warpgroup());
#pragma unroll
      for (int n = 0; n < C::kOutBoxTokens / 16; ++n) write_16_tokens(box, n, pairs[n]);
      ptx::fence_copy_engine();
      ptx::meet_threads(warpgroup());
      const int token = first_token + i * C::kOutBoxTokens;
      if (leads() && (!cuts || (i + 1) * C::kOutBoxTokens <= tokens)) {
        ptx::store_box(args.out_map,
                       C::kSwapped ? ptx::Corner{2 * token, first_row, batch}
                                   : ptx::Corner{2 * first_row, token, batch},
                       box);
      }
    }
  }

  // The copy engine would write a whole box, and so over another block's outputs.
  __device__ static void copy_last_box(const LinearParams& params, uint32_t boxes,
                                       const Ticket<C>& ticket) {
    const int zero = hidden_zero(ticket);
    const Matrix& out = (&params)[zero].out;
    const cuda::Work& work = ticket.work;
    const uint32_t thread = (threadIdx.x + zero) % ptx::kWarpgroupThreads;
    const uint32_t index = static_cast<uint32_t>(work.tokens) / C::kOutBoxTokens;
    const uint32_t box = boxes + index % C::kOutBoxes * C::kOutBoxBytes;
    const int row = warpgroup() * kGroupRows + thread % 8 * 8;
    const int first = index * C::kOutBoxTokens;
    const int batch =
        (C::kMayHalveSums || C::kIsWide) && !(&params)[zero].grouped() ? work.batch : 0;
#pragma unroll 1
    for (int token = thread / 8; first + token < work.tokens && row < work.rows; token += 16) {
      uint8_t* to =
          cuda::output_address(out, batch, work.first_token + first + token, work.first_row + row);
      *reinterpret_cast<uint4*>(to) =
          ptx::load_shared<uint4>(box + swizzled(token, thread % 8 * 16));
    }
  }

  // A word holds two tokens where stmatrix takes it, and otherwise two neighbouring rows.
  template <Format Out, int Count>
  __device__ static void narrow(const float4* values, uint4 (&to)[Count]) {
    const auto pair = [](float low, float high) { return cuda::narrow_pair(Out, low, high); };
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      const float4 a = values[2 * n];
      const float4 b = values[2 * n + 1];
      if constexpr (Operand::kOrder == RowOrder::kPlain) {
        to[n] = {pair(a.x, a.y), pair(a.z, a.w), pair(b.x, b.y), pair(b.z, b.w)};
      } else {
        to[n] = {pair(a.x, a.z), pair(a.y, a.w), pair(b.x, b.z), pair(b.y, b.w)};
      }
    }
  }

  __device__ static void write_16_tokens(uint32_t box, int n, const uint4& pairs) {
    const int lane = threadIdx.x % 32;
    const int warp = threadIdx.x / 32 % 4;
    if constexpr (C::kSwapped) {
      ptx::stmatrix<false>(box + (swizzled(warp * 16 + lane % 16, lane / 16 * 16) ^ 32 * n), pairs);
    } else if constexpr (Operand::kOrder == RowOrder::kPlain) {
      const uint32_t own = swizzled(lane / 16 * 8 + lane % 8, warp * 32 + lane / 8 % 2 * 16);
      ptx::stmatrix<true>(box + 16 * n * kChunkRowBytes + own, pairs);
    } else {
      const uint32_t words[4] = {pairs.x, pairs.y, pairs.z, pairs.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t own = swizzled(token() + i % 2, row(0) % kGroupRows * 2);
        ptx::store_shared(box + (16 * n + i / 2 * 8) * kChunkRowBytes + own, words[i]);
      }
    }
  }
};

}  // namespace mxmm::hopper
