// AVX-512 F and BW. simd/unpack.h says what each member does.
#ifdef __x86_64__
#include "cpu/simd/target.h"

MXMM_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw")
#include "cpu/simd/kernel.h"

namespace mxmm::cpu {
namespace {

// The bf16 of a positive code.
template <typename Type>
constexpr int16_t bf16_of(int code) {
  if (code == 0) return 0;
  int doublings = 0;
  for (; code < 1 << Type::kMantissaBits; code *= 2) ++doublings;
  return static_cast<int16_t>((code << (7 - Type::kMantissaBits)) +
                              ((127 - Type::kBias - doublings) << 7));
}

struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr int kMicroRows = 8;
  using Floats = float __attribute__((vector_size(64)));
  using Words = uint32_t __attribute__((vector_size(64)));
  using Shorts = int16_t __attribute__((vector_size(64)));

  static MXMM_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static MXMM_INLINE float sum(Floats floats) { return _mm512_reduce_add_ps(floats); }

  static MXMM_INLINE Words widen(const uint8_t* bytes) {
    return Words(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
  }

  // Byte shuffles stay within a quarter of the register, so each quarter first gets its 12 bytes.
  static MXMM_INLINE Words spread(const uint8_t* bytes) {
    const Words source{0, 1, 2, 2, 3, 4, 5, 5, 6, 7, 8, 8, 9, 10, 11, 11};
    const Words order =
        0x02010100U + 0x01010101U * Words{0, 3, 6, 9, 0, 3, 6, 9, 0, 3, 6, 9, 0, 3, 6, 9};
    const __m512i quarters =
        _mm512_permutexvar_epi32(__m512i(source), _mm512_maskz_loadu_epi32(0x0fff, bytes));
    return Words(_mm512_shuffle_epi8(quarters, __m512i(order)));
  }

  template <int N>
  static MXMM_INLINE Floats repeat(const float* floats) {
    if constexpr (N >= kLanes) {
      return _mm512_set1_ps(*floats);
    } else {
      const Words lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      return _mm512_permutexvar_ps(__m512i(lanes / N), _mm512_loadu_ps(floats));
    }
  }

  static MXMM_INLINE void unpack_f16(Words words, Floats& low, Floats& high) {
    low = _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(words)));
    high = _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(words >> 16)));
  }

  // A permute reads only the low four bits of each index.
  static MXMM_INLINE void unpack_e2m1(Words words, Floats (&parts)[8]) {
    const Floats values{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    for (int i = 0; i < 8; ++i) parts[i] = _mm512_permutexvar_ps(__m512i(words >> 4 * i), values);
  }

  // Two registers hold the bf16 of all 64 codes, and a permute reads the low six bits of each half.
  template <typename Type>
  static MXMM_INLINE void unpack_fp6(Words words, Floats (&parts)[4]) {
    const auto positive = Words(magnitudes<Type>(std::make_integer_sequence<int, 2 * kLanes>()));
    for (int i = 0; i < 2; ++i) {
      const Words down = Words{} + (0x00040000U + 0x00060006U * i);
      const auto values = Words(_mm512_permutex2var_epi16(
          __m512i(positive), _mm512_srlv_epi16(__m512i(words), __m512i(down)),
          __m512i(positive | 0x80008000U)));
      parts[i] = Floats(values << 16);
      parts[i + 2] = Floats(values & 0xffff0000U);
    }
  }

 private:
  // A vector and no array. In a function that GCC clones, it folds a wide load from a constant
  // array to zeros if the first element has no initialiser of its own. GCC 10 to 16 all do.
  template <typename Type, int... Code>
  static MXMM_INLINE Shorts magnitudes(std::integer_sequence<int, Code...> /*codes*/) {
    constexpr Shorts kValues{bf16_of<Type>(Code)...};
    return kValues;
  }
};

}  // namespace
}  // namespace mxmm::cpu
MXMM_END_TARGET

mxmm::cpu::TileKernel* const mxmm::cpu::kAvx512Kernel = compute_tile<Avx512>;
#endif
