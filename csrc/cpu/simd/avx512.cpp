// AVX-512 F and BW. simd/unpack.h says what each member does.
#ifdef __x86_64__
#include "cpu/simd/target.h"

MXMM_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw")
#include "cpu/simd/kernel.h"

namespace mxmm::cpu {
namespace {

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
};

}  // namespace
}  // namespace mxmm::cpu
MXMM_END_TARGET

mxmm::cpu::TileKernel* const mxmm::cpu::kAvx512Kernel = compute_tile<Avx512>;
#endif
