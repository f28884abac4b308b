// A consumer warpgroup's sums leave its registers in one of three ways.
#pragma once

#include <cstdint>

#include "kernels/hopper/operand.cuh"
#include "ptx/tensor_copy.cuh"

namespace mxmm::hopper {

template <typename C, typename Operand>
class Store {
  using Sums = float[C::kTokens / 2];

 public:
  __device__ static void run(const Arguments& args, uint32_t shared, const Ticket<C>& ticket,
                             Sums& sums) {
    if (ticket.work.rows <= static_cast<int>(threadIdx.x) / ptx::kWarpgroupThreads * kGroupRows) {
      return;
    }
    if constexpr (Operand::kFactor != 1) {
#pragma unroll
      for (float& sum : sums) sum *= Operand::kFactor;
    }
    if (ticket.slot != kWholeTile) {
      as_partial_sums(args, ticket, sums);
      return;
    }
    finish(args.params, ticket, sums);
    const uint32_t boxes = shared + args.layout.out_offset;
    if (!args.has_out_map) {
      one_by_one(args.params.out, ticket.work, sums);
    } else if (args.params.out.format == Format::kBf16) {
      in_boxes<Format::kBf16>(args.out_map, boxes, ticket.work, sums);
    } else {
      in_boxes<Format::kFp16>(args.out_map, boxes, ticket.work, sums);
    }
  }

  // Shared memory must outlast the copy engine's reads.
  __device__ static void drain() {
    if (leads()) ptx::wait_for_box_reads<0>();
  }

 private:
  __device__ static bool leads() { return threadIdx.x % ptx::kWarpgroupThreads == 0; }
  __device__ static int row(int which) { return output_row(Operand::kOrder, threadIdx.x, which); }
  __device__ static int token() { return threadIdx.x % 4 * 2; }

  // As [slot][8 tokens][thread], so that every store is contiguous; sum_partials sorts them.
  __device__ static void as_partial_sums(const Arguments& args, const Ticket<C>& ticket,
                                         const Sums& sums) {
    float4* to = args.partial_sums + ticket.slot * (C::kTokens / 8 * C::kConsumers) + threadIdx.x;
    const int tokens = ticket.work.tokens;
#pragma unroll
    for (int j = 0; j < C::kTokens / 8; ++j) {
      if (8 * j < tokens) {
        to[j * C::kConsumers] = {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]};
      }
    }
  }

  __device__ static void finish(const LinearParams& params, const Ticket<C>& ticket, Sums& sums) {
    const cuda::OutputColumn columns[2] = {ticket.columns[row(0)], ticket.columns[row(1)]};
#pragma unroll
    for (int j = 0; j < C::kTokens / 8; ++j) {
      const auto scales = *reinterpret_cast<const float2*>(&ticket.token_scales[8 * j + token()]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[4 * j + i] = columns[i / 2].finish(params, sums[4 * j + i], i % 2 ? scales.y : scales.x);
      }
    }
  }

  __device__ static void one_by_one(const Matrix& out, const cuda::Work work, const Sums& sums) {
    uint8_t* first = cuda::output_address(out, work.batch, work.first_token + token(),
                                          work.first_row + row(0));
    const int to_second = (row(1) - row(0)) * static_cast<int>(out.codes.column_stride);
#pragma unroll
    for (int j = 0; j < C::kTokens / 4; ++j) {
      const int offset = j / 2 * 8 + j % 2;
      uint8_t* to = first + offset * out.codes.row_stride;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (token() + offset < work.tokens && row(r) < work.rows) {
          cuda::store_output(out.format, to + r * to_second, sums[j / 2 * 4 + 2 * r + j % 2]);
        }
      }
    }
  }

  // Through swizzled boxes of [token][row], which the copy engine stores while the next tile runs.
  template <Format Out>
  __device__ static void in_boxes(const CUtensorMap& map, uint32_t boxes, const cuda::Work work,
                                  const Sums& sums) {
    constexpr int kAll = C::kTokens / kOutBoxTokens;
    const int warpgroup = threadIdx.x / ptx::kWarpgroupThreads;
    boxes += warpgroup * C::kOutBoxes * kOutBoxBytes;
#pragma unroll
    for (int first = 0; first < kAll; first += C::kOutBoxes) {
      const int count = min(C::kOutBoxes, kAll - first);
      drain();
      ptx::meet_warpgroup(warpgroup);
#pragma unroll
      for (int i = 0; i < count * kOutBoxTokens; i += 16) {
        write_16_tokens<Out>(boxes + i * kChunkRowBytes, &sums[(first * kOutBoxTokens + i) / 2]);
      }
      ptx::show_to_copy_engine();
      ptx::meet_warpgroup(warpgroup);
      if (!leads()) continue;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const ptx::Corner at{2 * (work.first_row + warpgroup * kGroupRows),
                             work.first_token + (first + i) * kOutBoxTokens, work.batch};
        ptx::store_box(map, at, boxes + i * kOutBoxBytes);
      }
    }
  }

  template <Format Out>
  __device__ static void write_16_tokens(uint32_t to, const float* sums) {
    if constexpr (Operand::kOrder == RowOrder::kPlain) {
      const int lane = threadIdx.x % 32;
      const auto pair = [&](int i) { return cuda::narrow_pair(Out, sums[2 * i], sums[2 * i + 1]); };
      ptx::stmatrix_transposed(
          to + swizzled(lane / 16 * 8 + lane % 8, threadIdx.x / 32 % 4 * 32 + lane / 8 % 2 * 16),
          {pair(0), pair(1), pair(2), pair(3)});
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = i / 2 * 4 + i % 2;
        ptx::store_shared(
            to + i / 2 * 8 * kChunkRowBytes + swizzled(token() + i % 2, row(0) % kGroupRows * 2),
            cuda::narrow_pair(Out, sums[at], sums[at + 2]));
      }
    }
  }
};

}  // namespace mxmm::hopper
