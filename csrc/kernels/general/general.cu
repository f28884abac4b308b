// The kernel that takes any formats, alignment and strides. Both operands are decoded to fp32 in
// shared memory, one element at a time, and multiplied without tensor cores.
#include <algorithm>
#include <utility>

#include "kernels/detours/detours.h"
#include "kernels/epilogue.cuh"
#include "kernels/groups.cuh"
#include "kernels/launch.cuh"
#include "kernels/linear.h"
#include "kernels/scheduler.cuh"
#include "ptx/grid.cuh"

namespace mxmm::cuda {
namespace {

constexpr int kSide = 16;  // threads along each side of the tile
constexpr int kThreads = kSide * kSide;

// Rows are 4 floats longer than Depth so that 16-byte reads of 8 rows cover all banks.
template <int Tile, int Depth>
using Panel = float[Tile][Depth + 4];

template <int Tile, int Depth>
__device__ void fill(Panel<Tile, Depth>& panel, const Matrix& matrix, int batch, int first_row,
                     int rows, int first_k) {
  const int column = threadIdx.x % Depth;
  const bool inside = first_k + column < matrix.columns;
  const uint32_t k = inside ? first_k + column : first_k;
  // Loading from a clamped position rather than under a branch lets all the loads fly together.
  visit(matrix.format, [&](auto format) {
    constexpr int kRowStep = kThreads / Depth;
    float values[Tile / kRowStep];
#pragma unroll
    for (int i = 0; i < Tile / kRowStep; ++i) {
      const uint32_t row =
          first_row + min(static_cast<int>(threadIdx.x) / Depth + i * kRowStep, rows - 1);
      values[i] = scaled_code<decltype(format)>(matrix, batch, row, k);
    }
#pragma unroll
    for (int i = 0; i < Tile / kRowStep; ++i) {
      panel[threadIdx.x / Depth + i * kRowStep][column] = inside ? values[i] : 0.0F;
    }
  });
}

// The same for a transposed weight, whose `row_scales` lie along the sum. Neighbouring threads take
// neighbouring columns of it here too, and so different rows of the panel.
template <int Tile, int Depth>
__device__ void fill_transposed(Panel<Tile, Depth>& panel, const Matrix& w, const View& row_scales,
                                const Work& work, int first_k) {
  constexpr int kStep = kThreads / Tile;
  const int output = threadIdx.x % Tile;
  const int depth = threadIdx.x / Tile;
  const uint32_t column = work.first_row + min(output, work.rows - 1);
  const auto row = [&](int i) -> uint32_t {
    return min(first_k + depth + i * kStep, static_cast<int>(w.rows) - 1);
  };
  float values[Depth / kStep];
  visit(w.format, [&](auto format) {
#pragma unroll
    for (int i = 0; i < Depth / kStep; ++i)
      values[i] = scaled_code<decltype(format)>(w, work.batch, row(i), column);
  });
#pragma unroll
  for (int i = 0; i < Depth / kStep; ++i) {
    if (row_scales.data != nullptr)
      values[i] *= *reinterpret_cast<const float*>(row_scales.row(work.batch, row(i)));
    panel[output][depth + i * kStep] = first_k + depth + i * kStep < w.rows ? values[i] : 0.0F;
  }
}

template <int Tile, bool Transposed>
__device__ void multiply_tile(const LinearParams& params, Work work, const View& row_scales) {
  constexpr int kEach = Tile / kSide;
  constexpr int kDepth = 2048 / Tile;
  __shared__ __align__(16) Panel<Tile, kDepth> x;
  __shared__ __align__(16) Panel<Tile, kDepth> w;
  if (params.grouped() && !place_in_group<Tile>(params, work)) return;
  const int token = threadIdx.x / kSide;
  const int row = threadIdx.x % kSide;

  ptx::wait_for_predecessor();
  float sums[kEach][kEach] = {};
  for (int first_k = 0; first_k < params.k(); first_k += kDepth) {
    // As a loop, so that the code for all formats is there once and no format's addresses are kept.
#pragma unroll 1
    for (int side = 0; side < (Transposed ? 1 : 2); ++side) {
      fill<Tile, kDepth>(side ? w : x, side ? params.w : params.x, work.batch,
                         side ? work.first_row : work.first_token, side ? work.rows : work.tokens,
                         first_k);
    }
    if constexpr (Transposed) fill_transposed<Tile, kDepth>(w, params.w, row_scales, work, first_k);
    __syncthreads();
    // Summing each panel apart keeps the rounding error of a long K small.
    float parts[kEach][kEach] = {};
#pragma unroll 1
    for (int k = 0; k < kDepth && token < work.tokens; k += 4) {
#pragma unroll
      for (int i = 0; i < kEach * kEach; ++i) {
        const auto a = *reinterpret_cast<const float4*>(&x[token + i / kEach * kSide][k]);
        const auto b = *reinterpret_cast<const float4*>(&w[row + i % kEach * kSide][k]);
        float& part = parts[i / kEach][i % kEach];
        part = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, part))));
      }
    }
#pragma unroll
    for (int i = 0; i < kEach * kEach; ++i)
      sums[i / kEach][i % kEach] += parts[i / kEach][i % kEach];
    __syncthreads();
  }

#pragma unroll
  for (int j = 0; j < kEach; ++j) {
    if (row + j * kSide >= work.rows) break;
    const int n = work.first_row + row + j * kSide;
    const OutputColumn column(params, work.batch, n);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (token + i * kSide >= work.tokens) break;
      const int m = work.first_token + token + i * kSide;
      const float value = column.finish(params, sums[i][j], params.x.global(work.batch, m));
      store_output(params.out.format, output_address(params.out, work.batch, m, n),
                   with_c(params, work.batch, m, n, value));
    }
  }
}

__device__ bool any_is_set(const Flags& flags) {
  ptx::release_successor();
  ptx::wait_for_predecessor();
  uint32_t any = 0;
  const int64_t whole = flags.count / sizeof(uint4);
#pragma unroll 1
  for (int64_t i = threadIdx.x; i < whole; i += kThreads) {
    const uint4 v = reinterpret_cast<const uint4*>(flags.bytes)[i];
    any |= v.x | v.y | v.z | v.w;
  }
  if (const int64_t at = whole * sizeof(uint4) + threadIdx.x; at < flags.count)
    any |= flags.bytes[at];
  return __syncthreads_or(static_cast<int>(any)) != 0;
}

template <int Tile, bool Transposed>
__global__ void __launch_bounds__(kThreads, 2)
    general_kernel(const __grid_constant__ LinearParams params, const TileScheduler scheduler,
                   const View row_scales, const Flags wanted, uint32_t tiles) {
  if (wanted.bytes != nullptr && !any_is_set(wanted)) return;
#pragma unroll 1
  for (uint32_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    multiply_tile<Tile, Transposed>(params, scheduler.work(tile), row_scales);
  }
}

template <int Tile>
void launch_tiles(const Queue& queue, LinearParams params, bool overlap, const Flags& wanted = {}) {
  const TileScheduler scheduler(params, Tile, Tile);
  Grid grid{scheduler.blocks(), kThreads, 0, overlap};
  const auto tiles = static_cast<uint32_t>(grid.blocks);
  // Flags are seldom set, and one wave of blocks finds that out soonest.
  if (wanted.bytes != nullptr && grid.blocks <= INT32_MAX) {
    grid.blocks = std::min<int64_t>(tiles, 2 * int64_t{queue.device->sms});
  }
  if (params.transposed) {
    // The epilogue must not see scales that belong to terms of the sum.
    const View row_scales =
        params.w.has_row_scales() ? std::exchange(params.w.global_scale, {}) : View{};
    launch<general_kernel<Tile, true>>(queue, grid, params, scheduler, row_scales, wanted, tiles);
  } else {
    launch<general_kernel<Tile, false>>(queue, grid, params, scheduler, View{}, wanted, tiles);
  }
}

}  // namespace

void launch_general(const Queue& queue, const LinearParams& params, const Problem& /*problem*/,
                    const Plan& plan) {
  if (plan.tokens == 16) {
    launch_tiles<16>(queue, params, plan.overlap);
  } else {
    launch_tiles<64>(queue, params, plan.overlap);
  }
}

void multiply_if_flagged(const Queue& queue, const LinearParams& params, const Flags& flags) {
  launch_tiles<64>(queue, params, true, flags);
}

}  // namespace mxmm::cuda
