// The vector types of `kBytes` bytes, and what can be done with them in portable code. Part of
// simd.h, once for each width.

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
