// Byte and bit shuffles, spelled out so that the compiler keeps each as one instruction.
#pragma once

#include <cstdint>

namespace mxmm::ptx {

// Each nibble of the selector picks a byte of {b, a}; with its top bit set, that byte's sign.
__device__ __forceinline__ uint32_t prmt(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t d;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(selector));
  return d;
}

// The bits of `a` where the mask is set, and of `b` elsewhere.
__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
  uint32_t d;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(d) : "r"(a), "r"(b), "r"(mask));
  return d;
}

// `b`, with the bits flipped that are set in both the mask and `a`.
__device__ __forceinline__ uint32_t flip_bits(uint32_t mask, uint32_t a, uint32_t b) {
  uint32_t d;
  asm("lop3.b32 %0, %1, %2, %3, 0x6c;" : "=r"(d) : "r"(a), "r"(b), "r"(mask));
  return d;
}

// Four e4m3 as two pairs of fp16. Only for sm_89 and later.
__device__ __forceinline__ void widen_e4m3(uint32_t codes, uint32_t& low, uint32_t& high) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low;"
      "cvt.rn.f16x2.e4m3x2 %1, high;}"
      : "=r"(low), "=r"(high)
      : "r"(codes));
}

// Two pairs of fp16, each value as the nearest finite e4m3 or NaN. Only for sm_89 and later.
__device__ __forceinline__ uint32_t narrow_to_e4m3(uint32_t low, uint32_t high) {
  uint32_t d;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1;"
      "cvt.rn.satfinite.e4m3x2.f16x2 high, %2; mov.b32 %0, {low, high};}"
      : "=r"(d)
      : "r"(low), "r"(high));
  return d;
}

// Unlike fmaxf, NaN if either is.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  float d;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}

// The same value, but one that the compiler keeps in a register rather than deriving it anew in
// every iteration of a loop.
__device__ __forceinline__ uint32_t keep(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <typename T>
__device__ __forceinline__ T* keep(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

}  // namespace mxmm::ptx
