// The small SIMD vocabulary that this folder is written in: the compiler's vector types, and the
// few operations that need an instruction set's own spelling.
#pragma once

#include <cstdint>

#include "core/scalar.h"

#if defined(GGNB_IS_avx2)
#include <immintrin.h>
#elif defined(GGNB_IS_neon)
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#define GGNB_INLINE inline __attribute__((always_inline))
#define GGNB_UNROLL _Pragma("GCC unroll 16")

namespace ggnb::GGNB_TARGET {

#if defined(GGNB_IS_avx2)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
constexpr int kLanes = kBytes / 4;

using Floats = float __attribute__((vector_size(kBytes)));
using Doubles = double __attribute__((vector_size(kBytes)));
using Ints = int32_t __attribute__((vector_size(kBytes)));
using Uints = uint32_t __attribute__((vector_size(kBytes)));
using Longs = uint64_t __attribute__((vector_size(kBytes)));
using Shorts = uint16_t __attribute__((vector_size(kBytes)));
using Bytes = uint8_t __attribute__((vector_size(kBytes)));  // quants are these, read as signed

GGNB_INLINE Floats splat(float x) { return x - Floats{}; }
GGNB_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
GGNB_INLINE Floats abs(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

// Bits `shift` and up of each byte, under `mask`.
GGNB_INLINE Bytes field(Bytes x, int shift, uint8_t mask) {
  return Bytes(Shorts(x) >> shift) & mask;
}

// Any address may be prefetched, so this one is not formed as a pointer into the same object.
GGNB_INLINE void prefetch(const void* p, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(p) + ahead));
}

// Each target defines:
//   fma(a, b, c)            a × b + c
//   min(a, b), max(a, b)    `b` if either is NaN
//   low(x), high(x)         half of the lanes, as doubles
//   sum(x)                  of the lanes
//   half_at(p)              one f16
//   widen_i8(p), widen_f16(p), widen_bf16(p), narrow_f16(p, x)
//   narrow_i8(four)         four vectors as one of bytes, saturated
//   transpose(square)       of kLanes vectors, in place
//   nibbles(p, at)          from value `at` on, of 32 that are 16 low nibbles and then the high
//   bit_mask(bits)          0xff in byte i where bit i is set
//   lookup(table, index)    in a table of 16 bytes
//   dot_bytes(a, b)         in each lane, the sum of four products of signed bytes
//   dot_small(a, b)         the same, where a is not negative
//   Word                    the integer that the blocked matmul holds a quant in
//   store_words(p, bytes)   signed bytes as Words
//   dot_words(sum, a, b)    `sum` plus the products of the Words that share a lane
#if defined(GGNB_IS_avx2)
#include "simd/avx2.h"
#elif defined(GGNB_IS_neon)
#include "simd/neon.h"
#else
#include "simd/baseline.h"
#endif

GGNB_INLINE double sum(Doubles x) {
  double total = 0;
  for (int i = 0; i < kLanes / 2; ++i) total += x[i];
  return total;
}

// The largest lane; NaN counts only in the first.
GGNB_INLINE float largest(Floats x) {
  float found = x[0];
  GGNB_UNROLL
  for (int i = 1; i < kLanes; ++i) found = x[i] > found ? x[i] : found;
  return found;
}

// The first `count` lanes from `p`, and `fill` in the rest.
GGNB_INLINE Floats load_some(const float* p, int64_t count, float fill = 0) {
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? p[i] : fill;
  return load<Floats>(lanes);
}

}  // namespace ggnb::GGNB_TARGET
