// AVX-512 F, BW, DQ, VL and VNNI: the vectors of 64 bytes. Part of simd.h.

constexpr int kBytes = 64;
#include "simd/vectors.h"

template <int which>
GGNB_INLINE narrow::Floats half_of(Floats x) {
  return narrow::Floats(_mm512_extractf64x4_pd(__m512d(x), which));
}

GGNB_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
GGNB_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
GGNB_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
GGNB_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
GGNB_INLINE Doubles low(Floats x) { return _mm512_cvtps_pd(half_of<0>(x)); }
GGNB_INLINE Doubles high(Floats x) { return _mm512_cvtps_pd(half_of<1>(x)); }
GGNB_INLINE float sum(Floats x) { return narrow::sum(half_of<0>(x) + half_of<1>(x)); }

GGNB_INLINE Floats widen_i8(const void* p) {
  return to_floats(Ints(_mm512_cvtepi8_epi32(load<__m128i>(p))));
}

GGNB_INLINE Floats widen_f16(const void* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }

GGNB_INLINE Floats widen_bf16(const void* p) {
  return Floats(Uints(_mm512_cvtepu16_epi32(load<__m256i>(p))) << 16);
}

GGNB_INLINE void narrow_f16(void* p, Floats x) {
  store(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// Each round interleaves the first eight vectors with the last eight.
GGNB_INLINE void transpose(Floats* x) {
  const Ints first = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  GGNB_UNROLL
  for (int round = 0; round < 4; ++round) {
    Floats mixed[16];
    GGNB_UNROLL
    for (int i = 0; i < 16; ++i) {
      mixed[i] = _mm512_permutex2var_ps(x[i / 2], __m512i(first + i % 2 * 8), x[i / 2 + 8]);
    }
    GGNB_UNROLL
    for (int i = 0; i < 16; ++i) x[i] = mixed[i];
  }
}

GGNB_INLINE Ints dot_words(Ints sum, Ints a, Ints b) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}
