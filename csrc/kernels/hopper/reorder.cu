// Copies 16-bit x into the order in which ReorderedOperand decodes the weights.
//
// Within a weight stage's columns, wgmma gives lane t word t of every 16 bytes of x, while that
// lane holds quarter t of the weights. So the 16 bytes numbered 4j + i get, from each quarter, pair
// i of its eight columns numbered j. Columns past K become zeros.
#include <algorithm>

#include "kernels/hopper/host.h"
#include "kernels/launch.cuh"
#include "kernels/layer/norm.cuh"
#include "kernels/warp/unpack.cuh"
#include "ptx/grid.cuh"
#include "ptx/registers.cuh"
#include "ptx/shared.cuh"

namespace mxmm::hopper {
namespace {

// A block is small enough to wait beside the previous product, and to run beside the next.
constexpr int kReorderWarps = 4;
constexpr int kReorderThreads = 32 * kReorderWarps;
constexpr int kTurnedBytes = 16 * kReorderThreads;
constexpr int kMostRuns = 8;  // for each warp
constexpr int kRunColumns = 256;

struct Reordering {
  View from, to;
  cuda::Divisor rows, row_runs;  // of a batch, and of a row
  uint32_t runs;
  uint32_t from_octets, to_octets;  // of a row
  int quarter_octets;
};

// Each lane gives 16 bytes of a run, and gets those that take their place.
class Turner {
 public:
  __device__ Turner(uint32_t shared, uint32_t quarter_octets) : own_(shared + 16 * threadIdx.x) {
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t j = lane % 8 & (quarter_octets - 1);
    named_ = own_ + 16 * (4 * (lane % 8 - j) + lane / 8 * quarter_octets + j - lane);
  }

  __device__ uint4 operator()(const uint4& octet) const {
    uint32_t pairs[4] = {octet.x, octet.y, octet.z, octet.w};
    cuda::to_e2m1_order(pairs);
    __syncwarp();
    ptx::store_shared(own_, uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
    __syncwarp();
    return ptx::ldmatrix(named_);
  }

 private:
  uint32_t own_, named_;
};

// A warp takes runs of one stage or two. A lane reads and writes 16 bytes of each.
__global__ void MXMM_REGISTERS(56, kReorderThreads)
    reorder_kernel(const __grid_constant__ Reordering job) {
  extern __shared__ uint4 turned[];
  ptx::release_successor();
  const uint32_t lane = threadIdx.x % 32;
  const Turner turn(ptx::shared_address(turned), job.quarter_octets);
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
    const uint4 gathered = turn(octets[i]);
    if (octet(i) < job.to_octets) *to = gathered;
  }
}

// A block takes a row. Each thread adds the squares of two of those that a norm has.
__global__ void MXMM_REGISTERS(56, kReorderThreads)
    normalize_and_reorder(const __grid_constant__ Reordering job,
                          const __grid_constant__ Norm norm) {
  static_assert(kNormThreads == 2 * kReorderThreads &&
                kMostNormedK == kMostRuns * kReorderWarps * kRunColumns);
  using Octet = cuda::Vector<BF16>;
  extern __shared__ uint4 turned[];
  ptx::release_successor();
  const uint32_t partials = ptx::shared_address(turned) + kTurnedBytes;
  const Turner turn(partials - kTurnedBytes, job.quarter_octets);
  const auto* from = reinterpret_cast<const uint4*>(job.from.row(0, blockIdx.x));
  auto* to = reinterpret_cast<uint4*>(job.to.row(0, blockIdx.x));
  const uint8_t* weight = norm.weight.codes.data;
  const auto octet = [](int i) { return i * kReorderThreads + threadIdx.x; };
  ptx::wait_for_predecessor();
  uint4 octets[kMostRuns] = {};
#pragma unroll
  for (int i = 0; i < kMostRuns; ++i) {
    if (octet(i) < job.from_octets) octets[i] = __ldcg(from + octet(i));
  }
#pragma unroll 1
  for (uint32_t at = threadIdx.x * 32; at < norm.weight_bytes(); at += kReorderThreads * 32) {
    ptx::prefetch_to_l1(weight + at);
  }
  float squares[2] = {};
#pragma unroll
  for (int i = 0; i < kMostRuns; ++i)
    cuda::add_squares<BF16>(bit_cast<Octet>(octets[i]), squares[i % 2]);
  cuda::post_squares(squares[0], partials);
  cuda::post_squares(squares[1], partials + kNormPartialsBytes / 2);
  __syncthreads();
  const float factor = cuda::norm_factor(norm, partials);
  const auto load = [&](uint32_t byte) { return *reinterpret_cast<const uint4*>(weight + byte); };
  // Unrolled, this would keep all the values from above, in fp32.
#pragma unroll 1
  for (int i = 0; i * kReorderThreads < job.to_octets; ++i) {
    auto values = bit_cast<Octet>(octets[0]);
    if (octet(i) < job.from_octets)
      values = cuda::normalized<BF16>(norm, values, factor, 16 * octet(i), load);
    const uint4 gathered = turn(bit_cast<uint4>(values));
    if (octet(i) < job.to_octets) to[octet(i)] = gathered;
#pragma unroll
    for (int j = 1; j < kMostRuns; ++j) octets[j - 1] = octets[j];
  }
}

}  // namespace

Matrix reorder(const cuda::Queue& queue, const Matrix& x, const std::optional<Norm>& norm,
               int planes, const Shape& shape, uint8_t* workspace, bool overlap) {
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
  if (norm) {
    cuda::launch<normalize_and_reorder>(
        queue, {rows, kReorderThreads, kTurnedBytes + kNormPartialsBytes, overlap}, job, *norm);
    return copy;
  }
  const auto rounds = ceil_div<int64_t>(runs, kReorderWarps);
  const int64_t blocks =
      std::max(std::min<int64_t>(rounds, queue.device->sms), ceil_div<int64_t>(rounds, kMostRuns));
  cuda::launch<reorder_kernel>(queue, {blocks, kReorderThreads, kTurnedBytes, overlap}, job);
  return copy;
}

}  // namespace mxmm::hopper
