// Any little-endian processor: the compiler maps these vectors to SSE2, NEON or plain code.
// simd/unpack.h says what each member does.
#include "cpu/simd/kernel.h"

namespace mxmm::cpu {
namespace {

struct Portable {
  static constexpr int kLanes = 4;
  static constexpr int kMicroRows = 4;
  using Floats = float __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));
  using Shorts = int16_t __attribute__((vector_size(16)));

  static MXMM_INLINE Floats fma(Floats a, Floats b, Floats c) {
#ifdef __aarch64__
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
  }

  static MXMM_INLINE float sum(Floats floats) {
    return (floats[0] + floats[2]) + (floats[1] + floats[3]);
  }

  static MXMM_INLINE Words widen(const uint8_t* bytes) {
    return Words{bytes[0], bytes[1], bytes[2], bytes[3]};
  }

  static MXMM_INLINE Words spread(const uint8_t* bytes) {
    const auto at = [bytes](int offset) {
      uint32_t word;
      memcpy(&word, bytes + offset, sizeof(word));
      return word;
    };
    const Words triples{at(0), at(3), at(6), at(8) >> 8};
    return (triples & 0xffffU) | (triples << 8 & 0xffff0000U);
  }

  template <int N>
  static MXMM_INLINE Floats repeat(const float* floats) {
    return Floats{floats[0], floats[1 / N], floats[2 / N], floats[3 / N]};
  }

  static MXMM_INLINE void unpack_f16(Words words, Floats& low, Floats& high) {
    low = decode_f16(words);
    high = decode_f16(words >> 16);
  }

  static MXMM_INLINE void unpack_e2m1(Words words, Floats (&parts)[8]) {
    for (int i = 0; i < 8; ++i) parts[i] = decode_finite<E2M1>(words >> 4 * i);
  }

  template <typename Type>
  static MXMM_INLINE void unpack_fp6(Words words, Floats (&parts)[4]) {
    constexpr int kFirstBit[] = {0, 6, 20, 26};
    for (int i = 0; i < 4; ++i) parts[i] = decode_finite<Type>(words >> kFirstBit[i]);
  }

 private:
  // Minifloat::decode on the low bits of every lane, as if each code were a number.
  template <typename Type>
  static MXMM_INLINE Floats decode_finite(Words codes) {
    const auto normal = Floats(((codes & (Type::kSignBit - 1)) << (23 - Type::kMantissaBits)) +
                               ((127U - Type::kBias) << 23));
    const Floats subnormal = normal + normal - power_of_two(1 - Type::kBias);
    const Floats magnitude = subnormal < normal ? subnormal : normal;
    return Floats(Words(magnitude) | (codes & Type::kSignBit) << (32 - Type::kBits));
  }

  static MXMM_INLINE Floats decode_f16(Words codes) {
    const auto special = Words((codes & 0x7c00U) == 0x7c00U);
    return Floats(Words(decode_finite<F16::Layout>(codes)) | (special & kFloatInfBits));
  }
};

}  // namespace

TileKernel* const kPortableKernel = compute_tile<Portable>;

}  // namespace mxmm::cpu
