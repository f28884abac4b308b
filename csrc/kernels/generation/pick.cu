// A block picks one row's token, with no sort. Its first pass finds the best logit of each group of
// threads. At least top_k logits reach the top_k-th best of those, and seldom many more, so a
// second pass gathers them, and each then finds its place by looking at all the others.
#include "kernels/generation/generation.h"
#include "kernels/launch.cuh"
#include "kernels/quantize/tiling.cuh"
#include "ptx/grid.cuh"

namespace mxmm::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kGroup = 4;
constexpr int kGroups = kThreads / kGroup;
constexpr int kInFlight = 16;
static_assert(kMaxCandidates < kGroups);

using Candidate = Pick::Candidate;

// Calls body(logit, token) for this thread's tokens in order, and with -inf for some past the end.
template <typename Body>
__device__ __forceinline__ void for_own_tokens(const Pick& job, const Body& body) {
  for (uint32_t first = threadIdx.x; first < job.tokens; first += kThreads * kInFlight) {
    float logits[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t token = first + i * kThreads;
      logits[i] = token < job.tokens ? job.logit(blockIdx.x, token) : -INFINITY;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) body(logits[i], first + i * kThreads);
  }
}

__device__ __forceinline__ uint64_t largest_in_warp(uint64_t key) {
  const auto high = static_cast<uint32_t>(key >> 32);
  const uint32_t best = __reduce_max_sync(kWholeWarp, high);
  return uint64_t{best} << 32 |
         __reduce_max_sync(kWholeWarp, high == best ? static_cast<uint32_t>(key) : 0);
}

__device__ __forceinline__ uint64_t largest_in_block(uint64_t key) {
  __shared__ uint64_t of_warps[kThreads / kWarpLanes];
  key = largest_in_warp(key);
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % kWarpLanes == 0) of_warps[threadIdx.x / kWarpLanes] = key;
  __syncthreads();
  return largest_in_warp(of_warps[threadIdx.x % kWarpLanes]);
}

// The rank of a logit that at least top_k reach, given each thread's best.
__device__ __forceinline__ uint32_t floor_of(uint32_t rank, uint32_t top_k) {
  __shared__ uint32_t of_groups[kGroups];
  for (int step = 1; step < kGroup; step *= 2) {
    rank = max(rank, __shfl_xor_sync(kWholeWarp, rank, step));
  }
  if (threadIdx.x % kGroup == 0) of_groups[threadIdx.x / kGroup] = rank;
  __syncthreads();
  uint32_t reaching = 0;
#pragma unroll 16
  for (uint32_t at = threadIdx.x % kGroup; at < kGroups; at += kGroup) {
    reaching += of_groups[at] >= rank ? 1 : 0;
  }
  for (int step = 1; step < kGroup; step *= 2)
    reaching += __shfl_xor_sync(kWholeWarp, reaching, step);
  return largest_in_block(reaching >= top_k ? rank : 0);
}

// The key of the best draw among this warp's candidates. Their order depends on timing, so sums
// are in fixed point, where it changes nothing.
__device__ __forceinline__ uint64_t best_draw(const Pick& job, const Candidate* candidates,
                                              uint32_t count, float best) {
  const uint32_t lane = threadIdx.x % kWarpLanes;
  uint32_t least = UINT32_MAX;
  for (uint32_t own = threadIdx.x / kWarpLanes; own < count; own += kThreads / kWarpLanes) {
    const float logit = candidates[own].logit;
    uint32_t better = 0;
    for (uint32_t at = lane; at < count; at += kWarpLanes)
      better += candidates[at].logit > logit ? 1 : 0;
    if (__reduce_add_sync(kWholeWarp, better) < job.top_k) least = min(least, rank_of(logit));
  }
  least = ~static_cast<uint32_t>(largest_in_block(~least));

  uint64_t winner = 0;
  for (uint32_t own = threadIdx.x / kWarpLanes; own < count; own += kThreads / kWarpLanes) {
    const Candidate self = candidates[own];
    if (rank_of(self.logit) < least) continue;
    uint64_t below = 0;
    uint64_t above = 0;
    for (uint32_t at = lane; at < count; at += kWarpLanes) {
      const Candidate other = candidates[at];
      const auto term = static_cast<uint64_t>(job.term(other.logit, best) * 0x1p32F);
      if (rank_of(other.logit) < least) continue;
      above += other.is_after(self) ? term : 0;
      below += other.is_after(self) ? 0 : term;
    }
    for (int step = kWarpLanes / 2; step > 0; step /= 2) {
      below += __shfl_xor_sync(kWholeWarp, below, step);
      above += __shfl_xor_sync(kWholeWarp, above, step);
    }
    if (above == 0 || static_cast<float>(below) > job.cut * static_cast<float>(below + above)) {
      winner = max(winner, job.draw(blockIdx.x, self.token, job.term(self.logit, best)));
    }
  }
  return winner;
}

__global__ void __launch_bounds__(kThreads) pick_tokens(const Pick job, Candidate* scratch) {
  __shared__ uint32_t count;
  if (threadIdx.x == 0) count = 0;
  ptx::release_successor();
  ptx::wait_for_predecessor();

  float own_best = -INFINITY;
  uint32_t own_token = threadIdx.x;
  for_own_tokens(job, [&](float logit, uint32_t token) {
    if (!(logit <= own_best) && !isnan(own_best)) own_best = logit, own_token = token;
  });
  int64_t token = Pick::token_of(largest_in_block(Pick::key(own_best, own_token)));
  if (job.noise.data != nullptr) {
    const float best = job.logit(blockIdx.x, token);
    token = -1;
    if (isfinite(best)) {
      const uint32_t floor = floor_of(rank_of(own_best), job.top_k);
      Candidate* const candidates = scratch + int64_t{blockIdx.x} * job.tokens;
      if (rank_of(own_best) >= floor) {
        for_own_tokens(job, [&](float logit, uint32_t at) {
          if (rank_of(logit) >= floor && logit > -INFINITY) {
            candidates[atomicAdd(&count, 1)] = {logit, at};
          }
        });
      }
      __syncthreads();
      token = Pick::token_of(largest_in_block(best_draw(job, candidates, count, best)));
    }
  }
  if (threadIdx.x == 0) job.out[blockIdx.x] = token;
}

}  // namespace

void pick(const Queue& queue, const Pick& job, Pick::Candidate* scratch) {
  if (job.rows > 0) launch<pick_tokens>(queue, {job.rows, kThreads, 0, true}, job, scratch);
}

}  // namespace mxmm::cuda
