// Any processor, in the compiler's portable vector code. Part of simd.h.

constexpr int kBytes = 16;
#include "simd/vectors.h"

using SignedShorts = int16_t __attribute__((vector_size(kBytes)));
using HalfShorts = uint16_t __attribute__((vector_size(kBytes / 2)));

GGNB_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
GGNB_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return a * b + c; }
GGNB_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
GGNB_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
GGNB_INLINE Doubles low(Floats x) { return Doubles{x[0], x[1]}; }
GGNB_INLINE Doubles high(Floats x) { return Doubles{x[2], x[3]}; }
GGNB_INLINE float sum(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }
GGNB_INLINE float half_at(const void* p) { return from_f16(load<uint16_t>(p)); }

GGNB_INLINE float first_half(const void* p) { return half_at(p); }

GGNB_INLINE Floats widen_i8(const void* p) {
  const int8_t* x = static_cast<const int8_t*>(p);
  return to_floats(Ints{x[0], x[1], x[2], x[3]});
}

GGNB_INLINE Floats widen_bf16(const void* p) {
  return Floats(__builtin_convertvector(load<HalfShorts>(p), Uints) << 16);
}

// `from_f16`, in every lane.
GGNB_INLINE Floats widen_f16(const void* p) {
  const Ints half = __builtin_convertvector(load<HalfShorts>(p), Ints), rest = half & 0x7fff;
  const Ints normal = ((rest << 13) + (112 << 23)) | ((rest >= 0x7c00) & 0x7f800000);
  const Ints size = rest < 0x400 ? Ints(to_floats(rest) * 0x1p-24f) : normal;
  return Floats(Uints(size) | Uints(half & 0x8000) << 16);
}

GGNB_INLINE void narrow_f16(void* p, Floats x) {
  store(p, HalfShorts{to_f16(x[0]), to_f16(x[1]), to_f16(x[2]), to_f16(x[3])});
}

GGNB_INLINE Bytes nibbles(const uint8_t* p, int at) {
  return field(load<Bytes>(p), at & 16 ? 4 : 0, 15);
}

GGNB_INLINE Bytes bit_mask(uint32_t bits) {
  constexpr uint64_t kEachByte = 0x0101010101010101;
  const Longs spread = {(bits & 255) * kEachByte, (bits >> 8 & 255) * kEachByte};
  return Bytes(Bytes(spread & 0x8040201008040201) != 0);
}

GGNB_INLINE Bytes add_where(uint32_t bits, Bytes x, uint8_t n) { return x + (bit_mask(bits) & n); }

GGNB_INLINE Bytes lookup(const int8_t* table, Bytes index) {
  int8_t found[kBytes];
  for (int i = 0; i < kBytes; ++i) found[i] = table[index[i]];
  return load<Bytes>(found);
}

GGNB_INLINE Bytes narrow_i8(const Ints* x) {
  int32_t wide[kBytes];
  int8_t narrow[kBytes];
  std::memcpy(wide, x, sizeof wide);
  for (int i = 0; i < kBytes; ++i)
    narrow[i] = wide[i] < -128 ? -128 : wide[i] > 127 ? 127 : wide[i];
  return load<Bytes>(narrow);
}

GGNB_INLINE void transpose(Floats* x) {
  const Floats a = x[0], b = x[1], c = x[2], d = x[3];
  GGNB_UNROLL
  for (int i = 0; i < 4; ++i) x[i] = Floats{a[i], b[i], c[i], d[i]};
}

using Word = int16_t;

GGNB_INLINE void store_words(Word* p, Bytes x) {
  for (int i = 0; i < kBytes; ++i) p[i] = static_cast<int8_t>(x[i]);
}

GGNB_INLINE Ints dot_words(Ints sum, Ints a, Ints b) {
#ifdef __SSE2__
  return sum + Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  // Words hold bytes, so their products fit.
  const Uints products = Uints(SignedShorts(a) * SignedShorts(b));
  return sum + (Ints(products << 16) >> 16) + (Ints(products) >> 16);
#endif
}

GGNB_INLINE Ints dot_bytes(Bytes a, Bytes b) {
  const auto even = [](Bytes x) { return Ints(SignedShorts(Shorts(x) << 8) >> 8); };
  const auto odd = [](Bytes x) { return Ints(SignedShorts(x) >> 8); };
  return dot_words(dot_words(Ints{}, even(a), even(b)), odd(a), odd(b));
}

constexpr bool kUnsigned = false;

GGNB_INLINE Ints dot_small(Ints sum, Bytes a, Bytes b) { return sum + dot_bytes(a, b); }
