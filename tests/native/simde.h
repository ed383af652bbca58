// Stands in for <immintrin.h>, so that the x86 targets run on any processor.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

// SIMDe 0.7 lacks these conversions. Each is that of the two halves.
namespace halves {

template <class Whole, class Half, class Argument, class Convert>
Whole convert(Argument x, const Convert& half) {
  Whole whole;
  for (int i = 0; i < 2; ++i) {
    Half part{};
    __builtin_memcpy(&part, reinterpret_cast<char*>(&x) + i * sizeof x / 2, sizeof x / 2);
    const auto done = half(part);
    __builtin_memcpy(reinterpret_cast<char*>(&whole) + i * sizeof done, &done, sizeof done);
  }
  return whole;
}

}  // namespace halves

#define GGNB_BY_HALVES(Whole, Half, x, call) \
  halves::convert<Whole, Half>(x, [](Half part) { return call; })

#ifndef _mm512_cvtps_pd
#define _mm512_cvtps_pd(x) GGNB_BY_HALVES(__m512d, __m128, x, _mm256_cvtps_pd(part))
#endif
#ifndef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(x) GGNB_BY_HALVES(__m512i, __m128i, x, _mm256_cvtepi8_epi32(part))
#endif
#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(x) GGNB_BY_HALVES(__m512i, __m128i, x, _mm256_cvtepu16_epi32(part))
#endif
#ifndef _mm512_cvtph_ps
#define _mm512_cvtph_ps(x) GGNB_BY_HALVES(__m512, __m128i, x, _mm256_cvtph_ps(part))
#endif
#ifndef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, mode) GGNB_BY_HALVES(__m256i, __m256, x, _mm256_cvtps_ph(part, mode))
#endif

#ifndef _mm256_mask_add_epi8
#define _mm256_mask_add_epi8(rest, bits, a, b) \
  _mm256_mask_mov_epi8(rest, bits, _mm256_add_epi8(a, b))
#endif
