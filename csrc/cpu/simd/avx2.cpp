// AVX2 with FMA and F16C. simd/unpack.h says what each member does.
#ifdef __x86_64__
#include "cpu/simd/target.h"

MXMM_BEGIN_TARGET("avx2,fma,f16c")
#include "cpu/simd/kernel.h"

namespace mxmm::cpu {
namespace {

struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr int kMicroRows = 4;
  using Floats = float __attribute__((vector_size(32)));
  using Words = uint32_t __attribute__((vector_size(32)));
  using Shorts = int16_t __attribute__((vector_size(32)));

  static MXMM_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static MXMM_INLINE float sum(Floats floats) {
    const __m128 four = _mm256_castps256_ps128(floats) + _mm256_extractf128_ps(floats, 1);
    const __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
  }

  static MXMM_INLINE Words widen(const uint8_t* bytes) {
    return Words(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes))));
  }

  // The upper side starts 4 bytes early, so as to end with the codes.
  static MXMM_INLINE Words spread(const uint8_t* bytes) {
    const __m256i sides = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(bytes + 8),
                                              reinterpret_cast<const __m128i*>(bytes));
    const Words order = 0x02010100U + 0x01010101U * Words{0, 3, 6, 9, 4, 7, 10, 13};
    return Words(_mm256_shuffle_epi8(sides, __m256i(order)));
  }

  template <int N>
  static MXMM_INLINE Floats repeat(const float* floats) {
    if constexpr (N >= kLanes) {
      return _mm256_set1_ps(*floats);
    } else {
      const __m256 four = _mm256_broadcast_ps(reinterpret_cast<const __m128*>(floats));
      return _mm256_permutevar_ps(four, __m256i(Words{0, 1, 2, 3, 4, 5, 6, 7} / N));
    }
  }

  static MXMM_INLINE void unpack_f16(Words words, Floats& low, Floats& high) {
    convert_sides(sort_halves(words), low, high);
  }

  // Through fp16: a product moves each code to the top of its half word, and a shift that keeps
  // the sign moves its mantissa under fp16's.
  template <typename Type>
  static MXMM_INLINE void unpack_fp6(Words words, Floats (&parts)[4]) {
    constexpr int kShift = Type::kMantissaBits;
    constexpr uint32_t kKept = 0x00010001U * (0x8000 | 0x7c00 >> kShift);
    constexpr float kRebias = 1 << (F16::Layout::kBias - Type::kBias);
    const __m256i halves = sort_halves(words);
    for (int i = 0; i < 2; ++i) {
      const Words up = Words{10, 10, 10, 10, 6, 6, 6, 6} - 6 * i;
      const auto top = Shorts(_mm256_mullo_epi16(halves, __m256i(0x00010001U << up)));
      convert_sides(__m256i(Words(top >> kShift) & kKept), parts[i], parts[i + 2]);
    }
    for (Floats& part : parts) part *= kRebias;
  }

  // Looks up the two bytes of each code's bf16. Interleaving them undoes split_halves.
  static MXMM_INLINE void unpack_e2m1(Words words, Floats (&parts)[8]) {
    constexpr uint32_t kSigns = 0x80808080;
    const __m256i low_table = table(0xc0800000, 0xc0804000, 0xc0800000, 0xc0804000);
    const __m256i high_table =
        table(0x3f3f3f00, 0x40404040, 0x3f3f3f00 | kSigns, 0x40404040 | kSigns);
    const auto split = Words(split_halves(words));
    for (int nibble = 0; nibble < 2; ++nibble) {
      const auto codes = __m256i(split >> 4 * nibble & 0x0f0f0f0fU);
      const __m256i low = _mm256_shuffle_epi8(low_table, codes);
      const __m256i high = _mm256_shuffle_epi8(high_table, codes);
      const auto first = Words(_mm256_unpacklo_epi8(low, high));
      const auto second = Words(_mm256_unpackhi_epi8(low, high));
      parts[nibble] = Floats(first << 16);
      parts[nibble + 2] = Floats(first & 0xffff0000U);
      parts[nibble + 4] = Floats(second << 16);
      parts[nibble + 6] = Floats(second & 0xffff0000U);
    }
  }

 private:
  // The same 16 bytes on both sides of a register, since byte shuffles stay on their side.
  static MXMM_INLINE __m256i table(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return __m256i(Words{a, b, c, d, a, b, c, d});
  }

  // On each side, the low halves of the four words, then their high halves.
  static MXMM_INLINE __m256i split_halves(Words words) {
    return _mm256_shuffle_epi8(__m256i(words),
                               table(0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a));
  }

  // The low halves of all eight words on one side, and their high halves on the other.
  static MXMM_INLINE __m256i sort_halves(Words words) {
    return _mm256_permute4x64_epi64(split_halves(words), 0b11'01'10'00);
  }

  static MXMM_INLINE void convert_sides(__m256i halves, Floats& low, Floats& high) {
    low = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    high = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
  }
};

}  // namespace
}  // namespace mxmm::cpu
MXMM_END_TARGET

mxmm::cpu::TileKernel* const mxmm::cpu::kAvx2Kernel = compute_tile<Avx2>;
#endif
