// Sorts routes by expert and copies each one's row of x to its place. A route's place is the number
// of routes that sort before it, so every kernel here only counts, and the order is stable.
//
// Few routes:  a block for each route counts among all of them. One launch.
// Many routes: a first kernel sorts up to 64 segments apart, and tabulates where each bucket ends
//              in each. A warp of the second adds up a route's place from those tables.
#include "kernels/divisor.cuh"
#include "kernels/moe/moe.h"
#include "kernels/quantize/tiling.cuh"
#include "ptx/grid.cuh"

namespace mxmm::cuda {
namespace {

constexpr int kFewRoutes = 1024;
constexpr int kFewThreads = 128;
constexpr int kFewWarps = kFewThreads / kWarpLanes;

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpLanes;
constexpr int kMaxSegments = 64;
constexpr int kWindowBits = 10;
constexpr int kWindow = 1 << kWindowBits;  // the buckets that one block of rank_segments counts
constexpr int kBlockExperts = kWarps;      // the offsets that one block writes

struct Sort {
  Routes routes;
  Divisor top_k;
  SortedRoutes out;
  // A row of x is `units` accesses, x.column_stride apart.
  View x;
  uint32_t units;

  // Null past the last route. That reads as a dead one, which sorts after all others.
  __device__ const uint32_t* address(uint32_t route) const {
    const uint32_t* address = routes.address(top_k.quotient(route), top_k.remainder(route));
    return route < routes.count() ? address : nullptr;
  }
  __device__ Id id(const uint32_t* address) const { return address ? routes.id(address) : Id{}; }
  __device__ Id id(uint32_t route) const { return id(address(route)); }
};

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

// A block's copy of one token's row. Its first loads are in flight while the places are counted.
template <typename Unit, int Threads>
class RowCopy {
 public:
  __device__ RowCopy(const Sort& sort, uint32_t token) : sort_(sort), from_(sort.x.row(0, token)) {
    load(0);
  }

  // `rows` are marked as in SortedRoutes.
  __device__ void store(const int32_t* rows, int count) {
    for (uint32_t first = 0; first < sort_.units; first += kUnits, load(first)) {
#pragma unroll 1
      for (int route = 0; route < count; ++route) {
        const int32_t row = rows[route];
        auto* to = reinterpret_cast<Unit*>(sort_.out.x.row(0, row < 0 ? ~row : row));
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
          const uint32_t unit = first + i * Threads + threadIdx.x;
          if (unit < sort_.units) to[unit] = row < 0 ? Unit{} : Unit{held_[i]};
        }
      }
    }
  }

 private:
  static constexpr int kUnits = 512;
  static constexpr int kHeld = kUnits / Threads;

  __device__ void load(uint32_t first) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const uint32_t unit = first + i * Threads + threadIdx.x;
      if (unit < sort_.units) {
        held_[i] = *reinterpret_cast<const Unit*>(from_ + unit * sort_.x.column_stride);
      }
    }
  }

  const Sort& sort_;
  const uint8_t* from_;
  Unit held_[kHeld] = {};
};

// Every route's id, spread over a block of kFewThreads.
class AllIds {
 public:
  __device__ explicit AllIds(const Sort& sort) : sort_(sort) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) addresses_[i] = sort.address(i * kFewThreads + threadIdx.x);
  }

  __device__ void load() {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) ids_[i] = sort_.id(addresses_[i]);
  }

  // How many of this warp's routes sort before number `route`, were that in `bucket`.
  __device__ uint32_t before(uint32_t bucket, uint32_t route) const {
    uint32_t count = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      count += sort_.routes.bucket(ids_[i]) < bucket + (i * kFewThreads + threadIdx.x < route);
    }
    return __reduce_add_sync(kWholeWarp, count);
  }

 private:
  static constexpr int kHeld = kFewRoutes / kFewThreads;
  const Sort& sort_;
  const uint32_t* addresses_[kHeld];
  Id ids_[kHeld];
};

// The first blocks take a route each, and the others kBlockExperts offsets.
template <typename Unit>
__global__ void __launch_bounds__(kFewThreads, 8) sort_few(const __grid_constant__ Sort sort) {
  extern __shared__ uint4 shared[];
  static_assert(kFewWarps == 4, "a uint4 holds a count from each warp");
  uint32_t* counts = reinterpret_cast<uint32_t*>(shared) + threadIdx.x / kWarpLanes;
  const auto total = [](uint4 parts) { return parts.x + parts.y + parts.z + parts.w; };
  const bool leads = threadIdx.x % kWarpLanes == 0;
  const Routes& routes = sort.routes;
  const uint32_t route = blockIdx.x;
  ptx::release_successor();
  AllIds ids(sort);
  const uint32_t* own_address = sort.address(route);
  ptx::wait_for_predecessor();

  ids.load();
  if (own_address) {
    const Id id = routes.id(own_address);
    RowCopy<Unit, kFewThreads> copy(sort, sort.top_k.quotient(route));
    const uint32_t count = ids.before(routes.bucket(id), route);
    if (leads) *counts = count;
    __syncthreads();
    const int32_t row = routes.marked(total(shared[0]), routes.bucket(id));
    if (threadIdx.x == 0) sort.out.rows[route] = row;
    copy.store(&row, 1);
    return;
  }
  const uint32_t first = (blockIdx.x - routes.count()) * kBlockExperts;
#pragma unroll
  for (int i = 0; i < kBlockExperts; ++i) {
    const uint32_t count = ids.before(first + i + 1, 0);
    if (leads) counts[i * kFewWarps] = count;
  }
  __syncthreads();
  if (threadIdx.x < kBlockExperts && first + threadIdx.x < routes.experts) {
    sort.out.offsets[first + threadIdx.x] = total(shared[threadIdx.x]);
  }
}

struct Counters {
  static constexpr int kPerThread = kWindow / kThreads;
  // Each warp's routes in each bucket, and later the place of its next one.
  alignas(16) uint32_t buckets[kWarps][kWindow];
  uint32_t below[kWarps];   // each warp's routes in earlier windows
  uint32_t totals[kWarps];  // the routes in the buckets that each warp scans
};

// Turns counts into first places, bucket by bucket and within a bucket warp by warp.
__device__ void scan(Counters& counters, const Segments& segments, uint32_t segment,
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
__device__ uint32_t peers_of(uint32_t bucket) {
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
__global__ void __launch_bounds__(kThreads)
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
__device__ uint32_t before_elsewhere(const Segments& segments, uint32_t bucket, uint32_t own) {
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

template <typename Unit>
void launch_sort(const Queue& queue, const Sort& sort, uint32_t* workspace) {
  const Routes& routes = sort.routes;
  const auto offset_blocks = ceil_div<int64_t>(routes.experts, kBlockExperts);
  if (routes.count() <= kFewRoutes) {
    const Grid grid{routes.count() + offset_blocks, kFewThreads, kBlockExperts * sizeof(uint4),
                    true};
    if (grid.blocks > 0) launch<sort_few<Unit>>(queue, grid, sort);
    return;
  }
  const Segments segments(routes, workspace);
  const int64_t windows = routes.experts / kWindow + 1;
  launch<rank_segments>(queue, {windows * segments.count, kThreads, sizeof(Counters), true}, sort,
                        segments);
  const Divisor bundles(ceil_div<uint32_t>(routes.top_k, kWarps));
  const Grid grid{routes.tokens * bundles.value() + offset_blocks, kThreads,
                  kWarps * sizeof(int32_t), true};
  launch<gather_ranked<Unit>>(queue, grid, sort, segments, bundles);
}

}  // namespace

int64_t sort_workspace(const Routes& routes) {
  if (routes.count() <= kFewRoutes) return 0;
  return (routes.experts + int64_t{1}) * Segments(routes, nullptr).count;
}

void sort_routes(const Queue& queue, const Routes& routes, const Matrix& x, const SortedRoutes& out,
                 uint32_t* workspace) {
  Sort sort{routes, Divisor(routes.top_k), out, x.codes, static_cast<uint32_t>(x.columns)};
  const int bits = info(x.format).code_bits;
  if (has_vector_rows(x, 128 / bits, 16)) {
    sort.units /= 128 / bits;
    sort.x.column_stride = 16;
    launch_sort<uint4>(queue, sort, workspace);
  } else if (bits == 16) {
    launch_sort<uint16_t>(queue, sort, workspace);
  } else {
    launch_sort<uint32_t>(queue, sort, workspace);
  }
}

}  // namespace mxmm::cuda
