// Copies 16-bit x into the order in which ReorderedOperand decodes the weights.
//
// Within a weight stage's columns, wgmma gives lane t word t of every 16 bytes of x, while that
// lane holds quarter t of the weights. So the 16 bytes numbered 4j + i get, from each quarter, pair
// i of its eight columns numbered j. Columns past K become zeros.
#include <algorithm>

#include "kernels/hopper/host.h"
#include "kernels/launch.cuh"
#include "kernels/warp/unpack.cuh"
#include "ptx/grid.cuh"
#include "ptx/registers.cuh"
#include "ptx/shared.cuh"

namespace mxmm::hopper {
namespace {

// A block is small enough to wait beside the previous product, and to run beside the next.
constexpr int kReorderWarps = 4;
constexpr int kMostRuns = 8;  // for each warp
constexpr int kRunColumns = 256;

struct Reordering {
  View from, to;
  cuda::Divisor rows, row_runs;  // of a batch, and of a row
  uint32_t runs;
  uint32_t from_octets, to_octets;  // of a row
  int quarter_octets;
};

// A warp takes runs of one stage or two. A lane reads and writes 16 bytes of each.
__global__ void MXMM_REGISTERS(56, 32 * kReorderWarps)
    reorder_kernel(const __grid_constant__ Reordering job) {
  extern __shared__ uint4 turned[];
  ptx::release_successor();
  const uint32_t lane = threadIdx.x % 32;
  const uint32_t j = lane % 8 & (job.quarter_octets - 1);
  const uint32_t own = ptx::shared_address(turned) + 16 * threadIdx.x;
  const uint32_t named = own + 16 * (4 * (lane % 8 - j) + lane / 8 * job.quarter_octets + j - lane);
  const auto run = [&](int i) {
    return (i * gridDim.x + blockIdx.x) * kReorderWarps + threadIdx.x / 32;
  };
  const auto octet = [&](int i) { return job.row_runs.remainder(run(i)) * 32 + lane; };
  const auto row = [&](int i) { return job.row_runs.quotient(run(i)); };
  const uint4* from[kMostRuns];
#pragma unroll
  for (int i = 0; i < kMostRuns; ++i) {
    const uint8_t* start = job.from.row(job.rows.quotient(row(i)), job.rows.remainder(row(i)));
    const bool exists = run(i) < job.runs && octet(i) < job.from_octets;
    from[i] = exists ? reinterpret_cast<const uint4*>(start) + octet(i) : nullptr;
  }
  ptx::wait_for_predecessor();
  uint4 octets[kMostRuns] = {};
#pragma unroll
  for (int i = 0; i < kMostRuns; ++i) {
    if (from[i] != nullptr) octets[i] = __ldcg(from[i]);
  }
#pragma unroll
  for (int i = 0; i < kMostRuns; ++i) {
    if (run(i) >= job.runs) break;
    uint4* to = reinterpret_cast<uint4*>(job.to.row(0, row(i))) + octet(i);
    uint32_t pairs[4] = {octets[i].x, octets[i].y, octets[i].z, octets[i].w};
    cuda::to_e2m1_order(pairs);
    __syncwarp();
    ptx::store_shared(own, uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
    __syncwarp();
    const uint4 gathered = ptx::ldmatrix(named);
    if (octet(i) < job.to_octets) *to = gathered;
  }
}

}  // namespace

Matrix reorder(const cuda::Queue& queue, const Matrix& x, int planes, const Shape& shape,
               uint8_t* workspace, bool overlap) {
  const int64_t rows = planes * x.rows;
  Matrix copy = x;
  copy.columns = shape.padded_k(x.columns);
  copy.codes = {workspace, x.batches > 1 ? rows * 2 * copy.columns : 0, 2 * copy.columns, 2};
  // The planner keeps these in range.
  const auto whole = [](int64_t value) { return static_cast<uint32_t>(value); };
  const auto row_runs = ceil_div<int64_t>(copy.columns, kRunColumns);
  const int64_t runs = x.batches * rows * row_runs;
  const Reordering job{x.codes,
                       copy.codes,
                       cuda::Divisor(whole(rows)),
                       cuda::Divisor(whole(row_runs)),
                       whole(runs),
                       whole(ceil_div<int64_t>(x.columns, 8)),
                       whole(copy.columns / 8),
                       shape.stage_k() / 32};
  const auto rounds = ceil_div<int64_t>(runs, kReorderWarps);
  const int64_t blocks =
      std::max(std::min<int64_t>(rounds, queue.device->sms), ceil_div<int64_t>(rounds, kMostRuns));
  cuda::launch<reorder_kernel>(queue,
                               {blocks, 32 * kReorderWarps, 16 * 32 * kReorderWarps, overlap}, job);
  return copy;
}

}  // namespace mxmm::hopper
