// Copies from global memory.
#pragma once

#include <cstdint>

namespace mxmm::ptx {

// Copies 16 aligned bytes to shared memory if `wanted`. With `zeros` it reads nothing and writes 0.
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, bool wanted, bool zeros) {
  asm volatile(
      "{.reg .pred w, z; setp.ne.b32 w, %2, 0; setp.ne.b32 z, %3, 0;"
      "@w cp.async.cg.shared.global.L2::256B [%0], [%1], 16, z;}" ::"r"(to),
      "l"(from), "r"(static_cast<int>(wanted)), "r"(static_cast<int>(zeros))
      : "memory");
}

// The same for 4 aligned bytes, through L1.
__device__ __forceinline__ void copy_word(uint32_t to, const void* from, bool wanted, bool zeros) {
  asm volatile(
      "{.reg .pred w, z; setp.ne.b32 w, %2, 0; setp.ne.b32 z, %3, 0;"
      "@w cp.async.ca.shared.global.L2::128B [%0], [%1], 4, z;}" ::"r"(to),
      "l"(from), "r"(static_cast<int>(wanted)), "r"(static_cast<int>(zeros))
      : "memory");
}

// Reads `bytes` of an aligned 16 and fills the rest with zeros.
__device__ __forceinline__ void copy_async_part(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(bytes)
               : "memory");
}

// Copies Bytes (4, 8 or 16, and aligned to that) through L1, reading `wanted` and zeroing the rest.
template <int Bytes>
__device__ __forceinline__ void copy_small(uint32_t to, const void* from, int wanted) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(to), "l"(from),
               "n"(Bytes), "r"(wanted)
               : "memory");
}

// Reads 16 aligned bytes into registers, and has L2 fetch the 256 around them.
__device__ __forceinline__ uint4 load_ahead(const void* from) {
  uint4 v;
  asm volatile("ld.global.cg.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from)
               : "memory");
  return v;
}

__device__ __forceinline__ void prefetch_line(const void* at) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at) : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

__device__ __forceinline__ void commit_copies_if(bool wanted) {
  asm volatile("{.reg .pred w; setp.ne.b32 w, %0, 0; @w cp.async.commit_group;}" ::"r"(
                   static_cast<int>(wanted))
               : "memory");
}

// Waits until at most `pending` of this thread's groups are unfinished, and never more than Most.
// The instruction takes only a constant.
template <int Most>
__device__ __forceinline__ void wait_for_copies(int pending = Most) {
  asm volatile("cp.async.wait_group %0;" ::"n"(Most) : "memory");
  if constexpr (Most > 0) {
    if (pending < Most) wait_for_copies<Most - 1>(pending);
  }
}

}  // namespace mxmm::ptx
