// mma.sync m16n8k16 with fp32 sums. With g = lane / 4 and t = lane % 4:
//   a0, a2: row g      a1, a3: row g + 8      b0, b1: column g
//   a0, a1 and b0 hold one pair of k for each t; a2, a3 and b1 hold another
//   d[0], d[1]: row g, columns 2t and 2t + 1      d[2], d[3]: the same for row g + 8
#pragma once

#include <cstdint>
#include <type_traits>

#include "formats/elements.h"

namespace mxmm::ptx {

template <typename Element>
__device__ __forceinline__ void mma(float (&d)[4], const uint4& a, uint32_t b0, uint32_t b1) {
#define MXMM_MMA(TYPE)                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Element, BF16>) {
    MXMM_MMA("bf16");
  } else {
    static_assert(std::is_same_v<Element, F16>);
    MXMM_MMA("f16");
  }
#undef MXMM_MMA
}

}  // namespace mxmm::ptx
