// NEON with the dot product extension. Part of simd.h.

constexpr int kBytes = 16;
#include "simd/vectors.h"

GGNB_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
GGNB_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
GGNB_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
GGNB_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
GGNB_INLINE Doubles low(Floats x) { return vcvt_f64_f32(vget_low_f32(x)); }
GGNB_INLINE Doubles high(Floats x) { return vcvt_high_f64_f32(x); }

GGNB_INLINE float sum(Floats x) { return vaddvq_f32(x); }

GGNB_INLINE Floats widen_f16(const void* p) { return vcvt_f32_f16(load<float16x4_t>(p)); }
GGNB_INLINE Floats widen_bf16(const void* p) {
  return Floats(vshll_n_u16(load<uint16x4_t>(p), 16));
}
GGNB_INLINE void narrow_f16(void* p, Floats x) { store(p, vcvt_f16_f32(x)); }

GGNB_INLINE float half_at(const void* p) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(load<uint16_t>(p))))[0];
}

GGNB_INLINE float first_half(const void* p) { return half_at(p); }

GGNB_INLINE Floats widen_i8(const void* p) {
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(p))))));
}

GGNB_INLINE Bytes nibbles(const uint8_t* p, int at) {
  return at & 16 ? load<Bytes>(p) >> 4 : load<Bytes>(p) & 15;
}

GGNB_INLINE Bytes bit_mask(uint32_t bits) {
  const uint8x16_t spread = vcombine_u8(vdup_n_u8(bits & 255), vdup_n_u8(bits >> 8 & 255));
  return vtstq_u8(spread, Bytes(Longs{} + 0x8040201008040201));
}

GGNB_INLINE Bytes add_where(uint32_t bits, Bytes x, uint8_t n) { return x + (bit_mask(bits) & n); }

GGNB_INLINE Bytes lookup(const int8_t* table, Bytes index) {
  return vqtbl1q_u8(load<Bytes>(table), index);
}

GGNB_INLINE Bytes narrow_i8(const Ints* x) {
  const int16x8_t first = vqmovn_high_s32(vqmovn_s32(x[0]), x[1]);
  const int16x8_t second = vqmovn_high_s32(vqmovn_s32(x[2]), x[3]);
  return Bytes(vqmovn_high_s16(vqmovn_s16(first), second));
}

GGNB_INLINE void transpose(Floats* x) {
  const float32x4x2_t even = vzipq_f32(x[0], x[2]), odd = vzipq_f32(x[1], x[3]);
  x[0] = vzip1q_f32(even.val[0], odd.val[0]), x[1] = vzip2q_f32(even.val[0], odd.val[0]);
  x[2] = vzip1q_f32(even.val[1], odd.val[1]), x[3] = vzip2q_f32(even.val[1], odd.val[1]);
}

using Word = int8_t;

GGNB_INLINE void store_words(Word* p, Bytes x) { store(p, x); }

GGNB_INLINE Ints dot_words(Ints sum, Ints a, Ints b) {
  return vdotq_s32(sum, int8x16_t(a), int8x16_t(b));
}

GGNB_INLINE Ints dot_bytes(Bytes a, Bytes b) { return dot_words(Ints{}, Ints(a), Ints(b)); }

constexpr bool kUnsigned = false;

GGNB_INLINE Ints dot_small(Ints sum, Bytes a, Bytes b) { return dot_words(sum, Ints(a), Ints(b)); }
