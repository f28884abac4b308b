// Thread block clusters, and sending values between their blocks. Only for sm_90 and later.
#pragma once

#include <cstdint>

namespace mxmm::ptx {

#if __CUDA_ARCH__ >= 900
constexpr bool kHasClusters = true;
#else
constexpr bool kHasClusters = false;
#endif

// One thread sets up a barrier, and then the cluster meets.
__device__ __forceinline__ void set_up_barrier(uint32_t barrier) {
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(barrier)
      : "memory");
}

// One thread says after how many bytes the barrier opens. Some may have arrived already.
__device__ __forceinline__ void expect_bytes(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// The two halves of a meeting of all the cluster's threads.
__device__ __forceinline__ void arrive_at_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ __forceinline__ void wait_for_cluster() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// Stores to the shared memory of the cluster's block `rank`, and counts the bytes on its barrier.
__device__ __forceinline__ void send(int rank, uint32_t to, uint32_t barrier, float4 v) {
  asm volatile(
      "{.reg .b32 to, barrier;"
      "mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 barrier, %2, %0;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3,%4,%5,%6}, "
      "[barrier];}" ::"r"(rank),
      "r"(to), "r"(barrier), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
      : "memory");
}

__device__ __forceinline__ void wait_for_bytes(uint32_t barrier) {
  asm volatile(
      "{.reg .pred open; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 open, "
      "[%0], 0;"
      "@!open bra again;}" ::"r"(barrier)
      : "memory");
}

}  // namespace mxmm::ptx
