// The second half of a split along K. As a kernel of its own it needs no flags in global memory:
// nothing to clear, nothing that streams could share, and no block that waits for another.
#include "kernels/hopper/host.h"
#include "kernels/launch.cuh"
#include "ptx/grid.cuh"

namespace mxmm::hopper {
namespace {

constexpr int kThreads = ptx::kWarpgroupThreads;
constexpr int kPitch = kGroupRows + 4;  // a fragment's stores fall into different banks
constexpr int kInFlight = 4;

// A block takes what one warpgroup stored for 8 tokens, and turns it to [token][row].
__global__ void __launch_bounds__(kThreads)
    sum_partials_kernel(const __grid_constant__ LinearParams params,
                        const __grid_constant__ Schedule schedule, const float4* partial_sums,
                        uint32_t warpgroups, uint32_t octets, int slot_size, RowOrder order) {
  extern __shared__ float turned[];
  ptx::release_successor();
  const int pair = schedule.deal().pair;
  const int warpgroup = blockIdx.x % warpgroups;
  const int octet = blockIdx.x / warpgroups % octets;
  const int tile = blockIdx.x / warpgroups / octets / pair;
  const int rank = blockIdx.x / warpgroups / octets % pair;
  const cuda::Work work = schedule.shared_work(tile, rank);
  const int first_slot = schedule.first_slot(tile, rank);
  const int last_slot = schedule.last_slot(tile, rank);
  const int row = warpgroup * kGroupRows + threadIdx.x % kGroupRows;
  const int token = 8 * octet + threadIdx.x / kGroupRows * 4;
  const float4* from = partial_sums + (octet * warpgroups + warpgroup) * kThreads + threadIdx.x;
  ptx::wait_for_predecessor();
  if (warpgroup * kGroupRows >= work.rows || 8 * octet >= work.tokens) return;

  const cuda::OutputColumn column(params, work.batch, work.first_row + min(row, work.rows - 1));
  float token_scales[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    token_scales[i] = params.x.global(work.batch, work.first_token + min(token + i, work.tokens - 1));
  }
  float sums[4] = {};
#pragma unroll 1
  for (int slot = first_slot; slot <= last_slot; slot += kInFlight * pair) {
    float4 parts[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (slot + i * pair <= last_slot) parts[i] = __ldcg(from + (slot + i * pair) * slot_size);
    }
#pragma unroll
    for (const float4& part : parts) {
      sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    turned[(threadIdx.x % 4 * 2 + i % 2) * kPitch + output_row(order, threadIdx.x, i / 2)] = sums[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (row >= work.rows || token + i >= work.tokens) break;
    const float sum = turned[(token % 8 + i) * kPitch + row % kGroupRows];
    cuda::store_output(params.out.format,
                       cuda::output_address(params.out, work.batch, work.first_token + token + i,
                                            work.first_row + row),
                       column.finish(params, sum, token_scales[i]));
  }
}

}  // namespace

void sum_partials(const cuda::Queue& queue, const Arguments& args, const Shape& shape,
                  RowOrder order, bool overlap) {
  const uint32_t warpgroups = shape.rows / kGroupRows;
  const uint32_t octets = ceil_div<int64_t>(std::min<int64_t>(shape.tokens, args.params.x.rows), 8);
  const int64_t blocks =
      int64_t{args.schedule.shared_tiles()} * args.schedule.deal().pair * octets * warpgroups;
  cuda::launch<sum_partials_kernel>(queue, {blocks, kThreads, 8 * kPitch * sizeof(float), overlap},
                                    args.params, args.schedule, args.partial_sums, warpgroups,
                                    octets, shape.tokens * shape.rows / 4, order);
}

}  // namespace mxmm::hopper
