// Sorts few routes in one launch: a block for each route counts among all of them.
#pragma once

#include "kernels/layer/sort.cuh"
#include "kernels/quantize/tiling.cuh"
#include "ptx/grid.cuh"

namespace mxmm::cuda::sorting {

constexpr int kFewRoutes = 1024;
constexpr int kFewThreads = 128;
constexpr int kFewWarps = kFewThreads / kWarpLanes;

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

}  // namespace mxmm::cuda::sorting
