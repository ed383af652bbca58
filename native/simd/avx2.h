// AVX2 with FMA and F16C. Part of simd.h.

#include "simd/x86.h"

constexpr bool kUnsigned = false;

GGNB_INLINE Ints dot_small(Ints sum, Bytes a, Bytes b) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(a), __m256i(b));
  return sum + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

// The instruction reads its first operand as unsigned, so a's sign bits are multiplied apart. The
// one pair that does not fit 16 bits, twice -128 × -128, comes out less by one.
GGNB_INLINE Ints dot_bytes(Bytes a, Bytes b) {
  const __m256i pairs = _mm256_subs_epi16(_mm256_maddubs_epi16(__m256i(a & 127), __m256i(b)),
                                          _mm256_maddubs_epi16(__m256i(a & 128), __m256i(b)));
  return Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

using Word = int16_t;

GGNB_INLINE void store_words(Word* p, Bytes x) {
  store(p, _mm256_cvtepi8_epi16(_mm256_castsi256_si128(__m256i(x))));
  store(p + 16, _mm256_cvtepi8_epi16(_mm256_extracti128_si256(__m256i(x), 1)));
}

GGNB_INLINE Ints dot_words(Ints sum, Ints a, Ints b) {
  sum += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#ifdef __AVX__
  asm("" : "+x"(sum));  // or the compiler regroups the additions and runs out of registers
#endif
  return sum;
}
