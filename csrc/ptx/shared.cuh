// Loads from and stores to shared memory, by 32-bit address.
#pragma once

#include <cstdint>
#include <type_traits>

namespace mxmm::ptx {

// The shuffle hides that this is a constant. Otherwise the compiler derives it anew, from a slow
// special register, in every iteration of a main loop.
__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return __shfl_sync(~0U, static_cast<uint32_t>(__cvta_generic_to_shared(pointer)), 0);
}

// Written as asm because CUDA 13.0's optimiser never finishes on some of these as plain loads.
template <typename T>
__device__ __forceinline__ auto load_shared(uint32_t at) {
  uint4 v;
  if constexpr (sizeof(T) == 16) {
    asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(at)
                 : "memory");
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("ld.shared.v2.b32 {%0,%1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(at) : "memory");
  } else {
    asm volatile("ld.shared.u%2 %0, [%1];" : "=r"(v.x) : "r"(at), "n"(8 * sizeof(T)) : "memory");
  }
  // Narrow integers come back widened, as the instruction leaves them.
  return *reinterpret_cast<std::conditional_t<sizeof(T) < 4, uint32_t, T>*>(&v);
}

template <typename T>
__device__ __forceinline__ void store_shared(uint32_t at, T value) {
  *static_cast<T*>(__cvta_shared_to_generic(at)) = value;
}

// These two are predicated, where the compiler would branch round them.
__device__ __forceinline__ void load_shared_if(bool wanted, uint32_t at, float4& v) {
  asm volatile("{.reg .pred w; setp.ne.b32 w, %5, 0; @w ld.shared.v4.f32 {%0,%1,%2,%3}, [%4];}"
               : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w)
               : "r"(at), "r"(static_cast<int>(wanted))
               : "memory");
}

__device__ __forceinline__ void store_shared_if(bool wanted, uint32_t at, const float4& v) {
  asm volatile(
      "{.reg .pred w; setp.ne.b32 w, %5, 0; @w st.shared.v4.f32 [%4], {%0,%1,%2,%3};}" ::"f"(v.x),
      "f"(v.y), "f"(v.z), "f"(v.w), "r"(at), "r"(static_cast<int>(wanted))
      : "memory");
}

// Four 8x16-byte matrices. Lane 8i + r names row r of matrix i; lane 4g + t receives bytes 4t to
// 4t + 3 of row g of each. With Transposed it receives 16-bit element g of rows 2t and 2t + 1.
template <bool Transposed = false>
__device__ __forceinline__ uint4 ldmatrix(uint32_t at) {
  uint4 v;
#define MXMM_LDMATRIX(MODE)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" MODE ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)                            \
               : "r"(at)                                                               \
               : "memory")
  if constexpr (Transposed) {
    MXMM_LDMATRIX(".trans");
  } else {
    MXMM_LDMATRIX("");
  }
#undef MXMM_LDMATRIX
  return v;
}

// The reverse of ldmatrix. Only for sm_90 and later.
template <bool Transposed>
__device__ __forceinline__ void stmatrix(uint32_t at, const uint4& v) {
#define MXMM_STMATRIX(MODE)                                                                       \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" MODE ".shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(at), \
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)                                             \
               : "memory")
  if constexpr (Transposed) {
    MXMM_STMATRIX(".trans");
  } else {
    MXMM_STMATRIX("");
  }
#undef MXMM_STMATRIX
}

}  // namespace mxmm::ptx
