// The small SIMD vocabulary that this folder is written in: the compiler's vector types, and the
// few operations that need an instruction set's own spelling.
//
// Most formats have blocks of 32 quants, so the code that takes blocks apart or makes them lives in
// the namespace `narrow`, whose vectors have at most 32 bytes. All else uses the widest vectors.
#pragma once

#include <cstdint>

#include "core/scalar.h"

#if defined(GGNB_INTRINSICS)  // a header that stands in for the processor's, for tests
#include GGNB_INTRINSICS
#elif defined(GGNB_IS_neon)
#include <arm_neon.h>
#elif !defined(GGNB_IS_baseline)
// GCC 12 takes AVX-512's deliberately undefined vectors for mistakes.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#define GGNB_UNROLL _Pragma("GCC unroll 16")
#define GGNB_ROLLED _Pragma("GCC unroll 1")

namespace ggnb::GGNB_TARGET {

// Any address may be prefetched, so this one is not formed as a pointer into the same object.
template <int cache_level = 1>
GGNB_INLINE void prefetch(const void* p, int64_t ahead) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(p) + ahead;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 4 - cache_level);
}

// Each target defines, for both widths:
//   kBytes                  in a vector; then it includes vectors.h
//   fma(a, b, c)            a × b + c
//   min(a, b), max(a, b)    `b` if either is NaN
//   low(x), high(x)         half of the lanes, as doubles
//   sum(x)                  of the lanes
//   widen_i8(p), widen_f16(p), widen_bf16(p), narrow_f16(p, x)
//   transpose(square)       of kLanes vectors, in place
//   dot_words(sum, a, b)    `sum` plus the products of the Words that share a lane
// and in `narrow`:
//   half_at(p)              one f16
//   first_half(p)           the same, where 16 bytes may be read
//   narrow_i8(four)         four vectors as one of bytes, saturated
//   nibbles(p, at)          from value `at` on, of 32 that are 16 low nibbles and then the high
//   bit_mask(bits)          0xff in byte i where bit i is set
//   add_where(bits, x, n)   x, plus n in byte i where bit i is set
//   lookup(table, index)    in a table of 16 bytes
//   dot_small(sum, a, b)    `sum` plus, in each lane, four products of bytes; `a` is from 0 to 127
//   kUnsigned               whether `dot_small` and `dot_words` read `a` as unsigned, up to 255
//   dot_bytes(a, b)         unless kUnsigned: in each lane, four products of any signed bytes
//   Word                    the integer that the blocked matmul holds a quant in
//   store_words(p, bytes)   signed bytes as Words
namespace narrow {
#if defined(GGNB_IS_avx512) || defined(GGNB_IS_avxvnni)
#include "simd/avxvnni.h"
#elif defined(GGNB_IS_avx2)
#include "simd/avx2.h"
#elif defined(GGNB_IS_neon)
#include "simd/neon.h"
#else
#include "simd/baseline.h"
#endif
}  // namespace narrow

#if defined(GGNB_IS_avx512)
#include "simd/avx512.h"
#else
using namespace narrow;
#endif

}  // namespace ggnb::GGNB_TARGET
