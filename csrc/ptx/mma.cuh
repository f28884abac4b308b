// mma.sync m16n8k16 with fp32 sums. With g = lane / 4 and t = lane % 4:
//   a0, a2: row g      a1, a3: row g + 8      b0, b1: column g
//   a0, a1 and b0 hold one pair of k for each t; a2, a3 and b1 hold another
//   d[0], d[1]: row g, columns 2t and 2t + 1      d[2], d[3]: the same for row g + 8
#pragma once

#include <cstdint>
#include <type_traits>

#include "formats/elements.h"

namespace mxmm::ptx {

#define MXMM_MMA(SHAPE, A, B)                                      \
  asm("mma.sync.aligned." SHAPE ".row.col.f32." A "." B            \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

template <typename Element>
__device__ __forceinline__ void mma(float (&d)[4], const uint4& a, uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<Element, BF16>) {
    MXMM_MMA("m16n8k16", "bf16", "bf16");
  } else {
    static_assert(std::is_same_v<Element, F16>);
    MXMM_MMA("m16n8k16", "f16", "f16");
  }
}

#if __CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
constexpr bool kHasFp8Mma = true;
#else
constexpr bool kHasFp8Mma = false;
#endif

// m16n8k32: the same registers, with four FP8 codes in place of each pair.
template <typename A, typename B>
__device__ __forceinline__ void mma_fp8(float (&d)[4], const uint4& a, uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<A, E4M3> && std::is_same_v<B, E4M3>) {
    MXMM_MMA("m16n8k32", "e4m3", "e4m3");
  } else if constexpr (std::is_same_v<A, E4M3>) {
    MXMM_MMA("m16n8k32", "e4m3", "e5m2");
  } else if constexpr (std::is_same_v<B, E4M3>) {
    MXMM_MMA("m16n8k32", "e5m2", "e4m3");
  } else {
    MXMM_MMA("m16n8k32", "e5m2", "e5m2");
  }
}

#undef MXMM_MMA

}  // namespace mxmm::ptx
