// The second half of a split along K. As a kernel of its own it needs no flags in global memory:
// nothing to clear, nothing that streams could share, and no block that waits for another.
#include "kernels/hopper/host.h"
#include "kernels/launch.cuh"
#include "kernels/packed_output.cuh"
#include "ptx/grid.cuh"
#include "ptx/shared.cuh"

namespace mxmm::hopper {
namespace {

constexpr int kInFlight = 5;

// A launch finds its arguments in no cache. This takes the misses while there is time to spare; the
// store to shared memory only keeps the loads alive.
template <typename T>
__device__ void warm_up(const T& arguments, uint32_t scratch) {
  uint32_t all = 0;
#pragma unroll
  for (size_t at = 0; at < sizeof(T) + 60; at += 64) {
    all ^= reinterpret_cast<const uint32_t*>(&arguments)[(at < sizeof(T) ? at : sizeof(T) - 4) / 4];
  }
  ptx::store_shared(scratch + 4 * threadIdx.x, all);
}

struct Tiles {
  const float4* partial_sums;
  int slot_size;        // in float4s
  cuda::Divisor parts;  // blocks for each tile
  RowOrder order;
};

// A warpgroup takes what one consumer warpgroup stored for 8 tokens, and turns it to [token][row].
template <bool Packs>
__global__ void __launch_bounds__(kSummingThreads, 4)
    sum_partials_kernel(const __grid_constant__ LinearParams params,
                        const __grid_constant__ Schedule schedule, const Tiles tiles) {
  extern __shared__ float all_turned[];
  ptx::release_successor();
  const int pair = schedule.deal().pair;
  const int tile = tiles.parts.quotient(blockIdx.x) >> (pair - 1);
  const int rank = tiles.parts.quotient(blockIdx.x) & (pair - 1);
  const cuda::Work work = schedule.shared_work(tile, rank);
  const int first_slot = schedule.first_slot(tile, rank);
  const int last_slot = schedule.last_slot(tile, rank);

  const int warpgroup = threadIdx.x / ptx::kWarpgroupThreads;
  const int thread = threadIdx.x % ptx::kWarpgroupThreads;
  const int first_row = warpgroup % kWarpgroups * kGroupRows;
  const int row = first_row + thread % kGroupRows;
  float* turned = all_turned + warpgroup * 8 * kSummingPitch;
  warm_up(params, ptx::shared_address(all_turned));
  __syncthreads();
  ptx::wait_for_predecessor();
  if (first_row >= work.rows) return;

  const cuda::OutputColumn column(params, work.batch, work.first_row + min(row, work.rows - 1));
  constexpr int kUnits = kSummingThreads / ptx::kWarpgroupThreads;
#pragma unroll 1
  for (int unit = tiles.parts.remainder(blockIdx.x) * kUnits + warpgroup;;
       unit += tiles.parts.value() * kUnits) {
    const int first_token = unit / kWarpgroups * 8;
    if (first_token >= work.tokens) break;
    // A warp finishes four tokens, and gets their scales from four of its lanes.
    const int token = first_token + thread / kGroupRows * 4;
    const int own_token = work.first_token + min(token + thread % 4, work.tokens - 1);
    const float token_scale = params.x.global(work.batch, own_token);
    const float out_scale = Packs ? params.out.global(work.batch, own_token) : 1;
    const float4* from = tiles.partial_sums + unit * ptx::kWarpgroupThreads + thread;
    float sums[4] = {};
#pragma unroll 1
    for (int slot = first_slot; slot <= last_slot; slot += kInFlight * pair) {
      float4 parts[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int at = slot + i * pair;
        if (at <= last_slot) parts[i] = __ldcg(from + at * tiles.slot_size);
      }
#pragma unroll
      for (const float4& part : parts) {
        sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
      }
    }
    // These fly together, which loads between the stores could not.
    cuda::DenseValue addends[4];
#pragma unroll
    for (int i = 0; i < 4 && !Packs; ++i) {
      addends[i] =
          cuda::element_of(params.c, work.batch, work.first_token + min(token + i, work.tokens - 1),
                           work.first_row + min(row, work.rows - 1));
    }
    ptx::meet_threads(warpgroup);  // the last unit has been read
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      turned[(thread % 4 * 2 + i % 2) * kSummingPitch + output_row(tiles.order, thread, i / 2)] =
          sums[i];
    }
    ptx::meet_threads(warpgroup);
    uint8_t* to = cuda::output_address(params.out, work.batch, work.first_token + token,
                                       work.first_row + row);
#pragma unroll Packs ? 1 : 4
    for (int i = 0; i < 4; ++i, to += params.out.codes.row_stride) {
      const float value =
          column.finish(params, turned[(token % 8 + i) * kSummingPitch + row % kGroupRows],
                        __shfl_sync(~0U, token_scale, i));
      const float own_out_scale = Packs ? __shfl_sync(~0U, out_scale, i) : 1;
      if (row >= work.rows || token + i >= work.tokens) continue;
      if constexpr (!Packs) {
        cuda::store_output(params.out.format, to, cuda::with_c(params, addends[i], value));
      } else {
        cuda::write_output(params, work.batch, work.first_token + token + i, work.first_row + row,
                           value, own_out_scale);
      }
    }
  }
}

}  // namespace

void sum_partials(const cuda::Queue& queue, const Arguments& args, const Shape& shape,
                  RowOrder order, bool overlap) {
  const Device& device = *queue.device;
  const int tiles = args.schedule.shared_tiles() * args.schedule.deal().pair;
  const auto octets = ceil_div<int>(std::min<int64_t>(shape.tokens, args.params.x.rows), 8);
  const int parts =
      std::clamp(device.sms / tiles, 1, ceil_div(octets * kConsumers, kSummingThreads));
  // Blocks that have to wait for room would all crowd into the first SMs that come free, unless
  // each asks for more than half of one.
  const bool fits_beside = shape.leaves_registers() && leaves_room(args.layout, device);
  const int shared_bytes = fits_beside ? kSummingBytes : device.shared_bytes_per_sm / 2;
  const auto launch = is_packed_output(args.params.out.format)
                          ? cuda::launch<sum_partials_kernel<true>, LinearParams, Schedule, Tiles>
                          : cuda::launch<sum_partials_kernel<false>, LinearParams, Schedule, Tiles>;
  launch(queue, {int64_t{tiles} * parts, kSummingThreads, shared_bytes, overlap}, args.params,
         args.schedule,
         Tiles{args.partial_sums, shape.capacity() * kRows / 4, cuda::Divisor(parts), order});
}

}  // namespace mxmm::hopper
