// AVX2 with VNNI's dot product, which AVX-512 has too for vectors of this size. It multiplies
// unsigned bytes by signed ones and sums them in 32 bits, so nothing saturates. Part of simd.h.

#include "simd/x86.h"

constexpr bool kUnsigned = true;

using Word = int8_t;

GGNB_INLINE void store_words(Word* p, Bytes x) { store(p, x); }

GGNB_INLINE Ints dot_words(Ints sum, Ints a, Ints b) {
  return Ints(_mm256_dpbusd_epi32(__m256i(sum), __m256i(a), __m256i(b)));
}

GGNB_INLINE Ints dot_small(Ints sum, Bytes a, Bytes b) { return dot_words(sum, Ints(a), Ints(b)); }

Ints dot_bytes(Bytes a, Bytes b);  // is never called
