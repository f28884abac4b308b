// Sorts many routes in two launches. The first sorts up to 64 segments apart, and tabulates where
// each bucket ends in each. A warp of the second adds up a route's place from those tables.
#pragma once

#include "kernels/layer/sort.cuh"
#include "kernels/quantize/tiling.cuh"
#include "ptx/grid.cuh"

namespace mxmm::cuda::sorting {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpLanes;
constexpr int kMaxSegments = 64;
constexpr int kWindowBits = 10;
constexpr int kWindow = 1 << kWindowBits;  // the buckets that one block of rank_segments counts
static_assert(kBlockExperts == kWarps, "a warp writes each offset");

struct Segments {
  uint32_t length;  // in routes, a multiple of kThreads
  uint32_t count;
  uint32_t* ends;  // [experts + 1][count]: the segment's routes in this bucket or an earlier one

  Segments(const Routes& routes, uint32_t* workspace)
      : length(std::max(2U, ceil_div<uint32_t>(routes.count(), kMaxSegments * kThreads)) *
               kThreads),
        count(ceil_div(routes.count(), length)),
        ends(workspace) {}

  __device__ uint32_t& end(uint32_t bucket, uint32_t segment) const {
    return ends[int64_t{bucket} * count + segment];
  }
};

struct Counters {
  static constexpr int kPerThread = kWindow / kThreads;
  // Each warp's routes in each bucket, and later the place of its next one.
  alignas(16) uint32_t buckets[kWarps][kWindow];
  uint32_t below[kWarps];   // each warp's routes in earlier windows
  uint32_t totals[kWarps];  // the routes in the buckets that each warp scans
};

// Turns counts into first places, bucket by bucket and within a bucket warp by warp.
__device__ inline void scan(Counters& counters, const Segments& segments, uint32_t segment,
                            uint32_t first_bucket, uint32_t last_bucket) {
  constexpr int kPerThread = Counters::kPerThread;
  const uint32_t warp = threadIdx.x / kWarpLanes;
  const uint32_t lane = threadIdx.x % kWarpLanes;
  const uint32_t first = threadIdx.x * kPerThread;
  uint32_t counts[kWarps][kPerThread];
  uint32_t own = 0;
#pragma unroll
  for (int w = 0; w < kWarps; ++w) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) own += counts[w][i] = counters.buckets[w][first + i];
  }
  uint32_t running = own;
#pragma unroll
  for (uint32_t distance = 1; distance < kWarpLanes; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(kWholeWarp, running, distance);
    if (lane >= distance) running += earlier;
  }
  if (lane == kWarpLanes - 1) counters.totals[warp] = running;
  __syncthreads();

  uint32_t place = running - own;
#pragma unroll
  for (uint32_t w = 0; w < kWarps; ++w) {
    place += counters.below[w] + (w < warp ? counters.totals[w] : 0);
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      counters.buckets[w][first + i] = place;
      place += counts[w][i];
    }
    const uint32_t bucket = first_bucket + first + i;
    if (bucket <= last_bucket) segments.end(bucket, segment) = place;
  }
}

// The lanes that, like this one, have `bucket` within the window, and the same one.
__device__ inline uint32_t peers_of(uint32_t bucket) {
  uint32_t peers = __ballot_sync(kWholeWarp, bucket < kWindow);
#pragma unroll
  for (int bit = 0; bit < kWindowBits; ++bit) {
    const bool set = bucket >> bit & 1;
    peers &= __ballot_sync(kWholeWarp, set) ^ (set ? 0 : kWholeWarp);
  }
  return peers;
}

// A block takes one segment and one window of buckets, and each warp an eighth of the segment.
// Leaves in out.rows each route's place within its segment.
static __global__ void __launch_bounds__(kThreads)
    rank_segments(const __grid_constant__ Sort sort, const Segments segments) {
  extern __shared__ uint4 shared[];
  auto& counters = *reinterpret_cast<Counters*>(shared);
  const uint32_t warp = threadIdx.x / kWarpLanes;
  const uint32_t lane = threadIdx.x % kWarpLanes;
  const uint32_t segment = blockIdx.x % segments.count;
  const uint32_t first_bucket = blockIdx.x / segments.count * kWindow;
  const uint32_t begin = segment * segments.length + warp * (segments.length / kWarps);
  const uint32_t end = min(begin + segments.length / kWarps, sort.routes.count());
  uint32_t* own = counters.buckets[warp];
  ptx::release_successor();
#pragma unroll
  for (int i = 0; i < kWindow / 4; i += kWarpLanes) reinterpret_cast<uint4*>(own)[i + lane] = {};
  __syncwarp();
  ptx::wait_for_predecessor();

  uint32_t below = 0;
  for (uint32_t route = begin + lane; route < end; route += 2 * kWarpLanes) {
    const Id ids[] = {sort.id(route), sort.id(route + kWarpLanes)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (route + i * kWarpLanes >= end) continue;
      const uint32_t bucket = sort.routes.bucket(ids[i]);
      below += bucket < first_bucket;
      if (bucket - first_bucket < kWindow) atomicAdd(own + (bucket - first_bucket), 1);
    }
  }
  below = __reduce_add_sync(kWholeWarp, below);
  if (lane == 0) counters.below[warp] = below;
  __syncthreads();
  scan(counters, segments, segment, first_bucket, sort.routes.experts);
  __syncthreads();

  for (uint32_t first = begin; first < end; first += kWarpLanes) {
    const uint32_t route = first + lane;
    const uint32_t bucket =
        route < end ? sort.routes.bucket(sort.id(route)) - first_bucket : kWindow;
    const uint32_t peers = peers_of(bucket);
    const uint32_t from_here = peers >> lane;
    const uint32_t place = bucket < kWindow ? own[bucket] + __popc(peers) - __popc(from_here) : 0;
    __syncwarp();
    if (bucket < kWindow) {
      sort.out.rows[route] = place;
      if (from_here == 1) own[bucket] = place + 1;
    }
    __syncwarp();
  }
}

// The routes that sort before one in `bucket` of segment `own`, in all the other segments.
__device__ inline uint32_t before_elsewhere(const Segments& segments, uint32_t bucket,
                                            uint32_t own) {
  uint32_t counts[kMaxSegments / kWarpLanes] = {};
#pragma unroll
  for (int i = 0; i < kMaxSegments / kWarpLanes; ++i) {
    const uint32_t segment = i * kWarpLanes + threadIdx.x % kWarpLanes;
    if (segment < segments.count && (segment < own || (segment > own && bucket > 0))) {
      counts[i] = segments.end(bucket - (segment > own), segment);
    }
  }
  static_assert(kMaxSegments == 2 * kWarpLanes);
  return __reduce_add_sync(kWholeWarp, counts[0] + counts[1]);
}

// The first blocks take up to kWarps routes of one token each, and the others kBlockExperts
// offsets. A token has `bundles` blocks.
template <typename Unit>
__global__ void __launch_bounds__(kThreads)
    gather_ranked(const __grid_constant__ Sort sort, const Segments segments,
                  const Divisor bundles) {
  extern __shared__ uint4 shared[];
  auto* rows = reinterpret_cast<int32_t*>(shared);
  const Routes& routes = sort.routes;
  const uint32_t warp = threadIdx.x / kWarpLanes;
  const bool leads = threadIdx.x % kWarpLanes == 0;
  const uint32_t token = bundles.quotient(blockIdx.x);
  const uint32_t first_slot = bundles.remainder(blockIdx.x) * kWarps;
  ptx::release_successor();
  ptx::wait_for_predecessor();

  if (token >= routes.tokens) {
    const uint32_t expert = (blockIdx.x - routes.tokens * bundles.value()) * kBlockExperts + warp;
    if (expert >= routes.experts) return;
    const uint32_t end = before_elsewhere(segments, expert, segments.count);
    if (leads) sort.out.offsets[expert] = end;
    return;
  }
  RowCopy<Unit, kThreads> copy(sort, token);
  if (const uint32_t slot = first_slot + warp; slot < routes.top_k) {
    const uint32_t route = token * routes.top_k + slot;
    const uint32_t place = leads ? sort.out.rows[route] : 0;
    const uint32_t bucket = routes.bucket(routes.id(routes.address(token, slot)));
    const uint32_t row = place + before_elsewhere(segments, bucket, route / segments.length);
    if (leads) sort.out.rows[route] = rows[warp] = routes.marked(row, bucket);
  }
  __syncthreads();
  copy.store(rows, min(routes.top_k - first_slot, uint32_t{kWarps}));
}

}  // namespace mxmm::cuda::sorting
