// Warpgroups (four warps) and their matrix instruction. Only for sm_90a.
//
// wgmma multiplies 64 rows in registers by Columns in shared memory, over 32 bytes of K. Each warp
// holds 16 rows of `a` and of the sums in mma.sync's fragments (see mma.cuh), with d[4j] to
// d[4j + 3] for columns 8j to 8j + 7. A word of `a` holds two 16-bit values or four FP8 ones.
#pragma once

#include <cstdint>
#include <type_traits>

#include "formats/elements.h"

namespace mxmm::ptx {

constexpr int kWarpgroupThreads = 128;
constexpr int kDescribedBytesLog2 = 4;  // adding 1 to a description moves it by 16 bytes

// Describes rows of 128 bytes under the 128-byte swizzle, from `at` bytes into shared memory.
__device__ __forceinline__ uint64_t describe_rows(uint32_t at) {
  constexpr uint64_t kEightRows = uint64_t{1024 >> kDescribedBytesLog2} << 32;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return (at & 0x3ffff) >> kDescribedBytesLog2 | kEightRows | kSwizzle128;
}

// clang-format off
#define MXMM_D4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define MXMM_D16(i) MXMM_D4(i), MXMM_D4((i) + 4), MXMM_D4((i) + 8), MXMM_D4((i) + 12)
#define MXMM_D32(i) MXMM_D16(i), MXMM_D16((i) + 16)
#define MXMM_D64(i) MXMM_D32(i), MXMM_D32((i) + 32)
#define MXMM_D96 MXMM_D64(0), MXMM_D32(64)
#define MXMM_TEN(p) \
  ",%" #p "0,%" #p "1,%" #p "2,%" #p "3,%" #p "4,%" #p "5,%" #p "6,%" #p "7,%" #p "8,%" #p "9"
#define MXMM_R10 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"
#define MXMM_R30 MXMM_R10 MXMM_TEN(1) MXMM_TEN(2)
#define MXMM_R60 MXMM_R30 MXMM_TEN(3) MXMM_TEN(4) MXMM_TEN(5)
#define MXMM_R80 MXMM_R60 MXMM_TEN(6) MXMM_TEN(7)
#define MXMM_R100 MXMM_R80 MXMM_TEN(8) MXMM_TEN(9)
#define MXMM_R120 MXMM_R100 MXMM_TEN(10) MXMM_TEN(11)

#define MXMM_TYPED(N, TYPES, TAIL, SUMS, A_B, ADD, ...)                                           \
  asm volatile("{.reg .pred add; setp.ne.b32 add, " ADD ", 0; wgmma.mma_async.sync.aligned.m64n"  \
               #N TYPES " {" SUMS "}, " A_B ", add, 1, 1" TAIL ";}"                               \
               : __VA_ARGS__                                                                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<int>(add)))

// d = a x b, plus d if `add`. No register may be touched until wait_for_wgmmas. `a` has b's type if
// that has 16 bits, and is otherwise e4m3 unless AElement is E5M2.
#define MXMM_WGMMA(N, ...)                                                                        \
  template <typename Element, typename AElement>                                                  \
  __device__ __forceinline__ void wgmma(float (&d)[(N) / 2], const uint32_t (&a)[4], uint64_t b,  \
                                        bool add) {                                               \
    if constexpr (std::is_same_v<Element, BF16>) {                                                \
      MXMM_TYPED(N, "k16.f32.bf16.bf16", ", 0", __VA_ARGS__);                                     \
    } else if constexpr (std::is_same_v<Element, F16>) {                                          \
      MXMM_TYPED(N, "k16.f32.f16.f16", ", 0", __VA_ARGS__);                                       \
    } else if constexpr (std::is_same_v<Element, E5M2>) {                                         \
      static_assert(std::is_same_v<AElement, E4M3>);                                              \
      MXMM_TYPED(N, "k32.f32.e4m3.e5m2", "", __VA_ARGS__);                                        \
    } else if constexpr (std::is_same_v<AElement, E5M2>) {                                        \
      MXMM_TYPED(N, "k32.f32.e5m2.e4m3", "", __VA_ARGS__);                                        \
    } else {                                                                                      \
      MXMM_TYPED(N, "k32.f32.e4m3.e4m3", "", __VA_ARGS__);                                        \
    }                                                                                             \
  }

MXMM_WGMMA(32, MXMM_R10 ",%10,%11,%12,%13,%14,%15", "{%16,%17,%18,%19}, %20", "%21", MXMM_D16(0))
MXMM_WGMMA(48, MXMM_R10 MXMM_TEN(1) ",%20,%21,%22,%23", "{%24,%25,%26,%27}, %28", "%29",
           MXMM_D16(0), MXMM_D4(16), MXMM_D4(20))
MXMM_WGMMA(64, MXMM_R30 ",%30,%31", "{%32,%33,%34,%35}, %36", "%37", MXMM_D32(0))
MXMM_WGMMA(80, MXMM_R30 MXMM_TEN(3), "{%40,%41,%42,%43}, %44", "%45",
           MXMM_D32(0), MXMM_D4(32), MXMM_D4(36))
MXMM_WGMMA(96, MXMM_R30 MXMM_TEN(3) ",%40,%41,%42,%43,%44,%45,%46,%47",
           "{%48,%49,%50,%51}, %52", "%53", MXMM_D32(0), MXMM_D16(32))
MXMM_WGMMA(112, MXMM_R30 MXMM_TEN(3) MXMM_TEN(4) ",%50,%51,%52,%53,%54,%55",
           "{%56,%57,%58,%59}, %60", "%61", MXMM_D32(0), MXMM_D16(32), MXMM_D4(48), MXMM_D4(52))
MXMM_WGMMA(128, MXMM_R60 ",%60,%61,%62,%63", "{%64,%65,%66,%67}, %68", "%69", MXMM_D64(0))
MXMM_WGMMA(144, MXMM_R60 MXMM_TEN(6) ",%70,%71", "{%72,%73,%74,%75}, %76", "%77",
           MXMM_D64(0), MXMM_D4(64), MXMM_D4(68))
MXMM_WGMMA(160, MXMM_R80, "{%80,%81,%82,%83}, %84", "%85", MXMM_D64(0), MXMM_D16(64))
MXMM_WGMMA(168, MXMM_R80 ",%80,%81,%82,%83", "{%84,%85,%86,%87}, %88", "%89",
           MXMM_D64(0), MXMM_D16(64), MXMM_D4(80))
MXMM_WGMMA(176, MXMM_R80 ",%80,%81,%82,%83,%84,%85,%86,%87", "{%88,%89,%90,%91}, %92", "%93",
           MXMM_D64(0), MXMM_D16(64), MXMM_D4(80), MXMM_D4(84))
MXMM_WGMMA(184, MXMM_R80 MXMM_TEN(8) ",%90,%91", "{%92,%93,%94,%95}, %96", "%97",
           MXMM_D64(0), MXMM_D16(64), MXMM_D4(80), MXMM_D4(84), MXMM_D4(88))
MXMM_WGMMA(192, MXMM_R80 MXMM_TEN(8) ",%90,%91,%92,%93,%94,%95", "{%96,%97,%98,%99}, %100", "%101",
           MXMM_D96)
MXMM_WGMMA(200, MXMM_R100, "{%100,%101,%102,%103}, %104", "%105", MXMM_D96, MXMM_D4(96))
MXMM_WGMMA(208, MXMM_R100 ",%100,%101,%102,%103", "{%104,%105,%106,%107}, %108", "%109",
           MXMM_D96, MXMM_D4(96), MXMM_D4(100))
MXMM_WGMMA(216, MXMM_R100 ",%100,%101,%102,%103,%104,%105,%106,%107",
           "{%108,%109,%110,%111}, %112", "%113", MXMM_D96, MXMM_D4(96), MXMM_D4(100), MXMM_D4(104))
MXMM_WGMMA(224, MXMM_R100 MXMM_TEN(10) ",%110,%111", "{%112,%113,%114,%115}, %116", "%117",
           MXMM_D96, MXMM_D16(96))
MXMM_WGMMA(232, MXMM_R100 MXMM_TEN(10) ",%110,%111,%112,%113,%114,%115",
           "{%116,%117,%118,%119}, %120", "%121", MXMM_D96, MXMM_D16(96), MXMM_D4(112))
MXMM_WGMMA(240, MXMM_R120, "{%120,%121,%122,%123}, %124", "%125",
           MXMM_D96, MXMM_D16(96), MXMM_D4(112), MXMM_D4(116))
MXMM_WGMMA(248, MXMM_R120 ",%120,%121,%122,%123", "{%124,%125,%126,%127}, %128", "%129",
           MXMM_D96, MXMM_D16(96), MXMM_D4(112), MXMM_D4(116), MXMM_D4(120))
MXMM_WGMMA(256, MXMM_R120 ",%120,%121,%122,%123,%124,%125,%126,%127",
           "{%128,%129,%130,%131}, %132", "%133", MXMM_D64(0), MXMM_D64(64))
// clang-format on

#undef MXMM_WGMMA
#undef MXMM_TYPED
#undef MXMM_R120
#undef MXMM_R100
#undef MXMM_R80
#undef MXMM_R60
#undef MXMM_R30
#undef MXMM_R10
#undef MXMM_TEN
#undef MXMM_D96
#undef MXMM_D64
#undef MXMM_D32
#undef MXMM_D16
#undef MXMM_D4

// A group of wgmmas lies between these two.
__device__ __forceinline__ void begin_wgmmas() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_wgmmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PendingGroups>
__device__ __forceinline__ void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PendingGroups) : "memory");
}

// Keeps the compiler from moving uses of these registers across the fence or wait next to it.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// The same, and keeps what comes before from being merged with like code that has another tag.
template <int Tag>
__device__ __forceinline__ void pin(float& value) {
  asm volatile("// %1" : "+f"(value) : "n"(Tag) : "memory");
}

template <typename T, int Count>
__device__ __forceinline__ void pin(T (&values)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) pin(values[i]);
}

// A use that ptxas can't remove, since it doesn't know that `nonzero` is.
__device__ __forceinline__ void feign_use(const uint32_t (&a)[4], uint32_t nonzero) {
  asm volatile(
      "{.reg .pred never; setp.eq.u32 never, %0, 0; @never st.shared.v4.b32 [%0], "
      "{%1,%2,%3,%4};}" ::"r"(nonzero),
      "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
      : "memory");
}

// A meeting of some of the block's warps, which may come from different code. Up to 15 can go on at
// once.
template <int Threads = kWarpgroupThreads>
__device__ __forceinline__ void meet_threads(int meeting) {
  asm volatile("barrier.sync %0, %1;" ::"r"(meeting + 1), "n"(Threads) : "memory");
}

// A warpgroup gives registers up, or takes those that others gave up.
template <int Registers>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace mxmm::ptx
