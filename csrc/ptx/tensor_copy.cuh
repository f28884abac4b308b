// The copy engine (TMA): boxes of a tensor to and from shared memory. Only for sm_90 and later.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace mxmm::ptx {

// Where a box begins. What lies outside the tensor reads as zeros and is not written.
struct Corner {
  int byte, row, matrix;
};

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Into L2 only.
__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(at.byte), "r"(at.row), "r"(at.matrix)
               : "memory");
}

__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap& map, Corner at,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(at.byte), "r"(at.row), "r"(at.matrix), "r"(barrier)
      : "memory");
}

// To the same place, and counted on the same barrier, in each block of the mask.
__device__ __forceinline__ void multicast_box(uint32_t to, const CUtensorMap& map, Corner at,
                                              uint32_t barrier, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.byte), "r"(at.row), "r"(at.matrix), "r"(barrier), "h"(blocks)
      : "memory");
}

// Puts this thread's accesses to shared memory before those that the copy engine is then given.
__device__ __forceinline__ void fence_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, Corner at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.byte), "r"(at.row), "r"(at.matrix), "r"(from)
      : "memory");
}

// Waits until all but this thread's last Pending stores have been read from shared memory.
template <int Pending>
__device__ __forceinline__ void wait_for_box_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace mxmm::ptx
