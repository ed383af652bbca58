// What the x86 targets share: vectors of 32 bytes, with AVX2, FMA and F16C. Part of simd.h.

constexpr int kBytes = 32;
#include "simd/vectors.h"

GGNB_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
GGNB_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
GGNB_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
GGNB_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
GGNB_INLINE Doubles low(Floats x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
GGNB_INLINE Doubles high(Floats x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }

GGNB_INLINE float sum(Floats x) {
  const __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

GGNB_INLINE float half_at(const void* p) {
  return _mm_cvtph_ps(_mm_cvtsi32_si128(load<uint16_t>(p)))[0];
}

GGNB_INLINE float first_half(const void* p) { return _mm256_cvtph_ps(load<__m128i>(p))[0]; }

GGNB_INLINE Floats widen_i8(const void* p) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(p))));
}

GGNB_INLINE Floats widen_f16(const void* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }

GGNB_INLINE Floats widen_bf16(const void* p) {
  return Floats(Uints(_mm256_cvtepu16_epi32(load<__m128i>(p))) << 16);
}

GGNB_INLINE void narrow_f16(void* p, Floats x) {
  store(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

GGNB_INLINE Bytes nibbles(const uint8_t* p, int) {
  return Bytes(Longs(_mm256_broadcastsi128_si256(load<__m128i>(p))) >> Longs{0, 0, 4, 4}) & 15;
}

GGNB_INLINE Bytes bit_mask(uint32_t bits) {
#ifdef GGNB_IS_avx512
  return Bytes(_mm256_movm_epi8(bits));
#else
  const Longs which = Longs{0, 1, 2, 3} * 0x0101010101010101;
  const Bytes spread = Bytes(_mm256_shuffle_epi8(__m256i(Uints{} + bits), __m256i(which)));
  const Bytes bit = Bytes(Longs{} + 0x8040201008040201);
  return Bytes((spread & bit) == bit);
#endif
}

GGNB_INLINE Bytes add_where(uint32_t bits, Bytes x, uint8_t n) {
#ifdef GGNB_IS_avx512
  return Bytes(_mm256_mask_add_epi8(__m256i(x), bits, __m256i(x), __m256i(Bytes{} + n)));
#else
  return x + (bit_mask(bits) & n);
#endif
}

GGNB_INLINE Bytes lookup(const int8_t* table, Bytes index) {
  const __m256i both = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return Bytes(_mm256_shuffle_epi8(both, __m256i(index)));
}

GGNB_INLINE Bytes narrow_i8(const Ints* x) {
  const __m256i mixed = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(x[0]), __m256i(x[1])),
                                           _mm256_packs_epi32(__m256i(x[2]), __m256i(x[3])));
  return Bytes(_mm256_permutevar8x32_epi32(mixed, __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
}

GGNB_INLINE void transpose(Floats* x) {
  Floats pairs[8], fours[8];
  GGNB_UNROLL
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(x[i], x[i + 1]),
    pairs[i + 1] = _mm256_unpackhi_ps(x[i], x[i + 1]);
  }
  GGNB_UNROLL
  for (int i = 0; i < 8; i += 2) {
    const int from = i / 4 * 4 + i / 2 % 2;
    fours[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    fours[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
  }
  GGNB_UNROLL
  for (int i = 0; i < 4; ++i) {
    x[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
    x[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
  }
}
