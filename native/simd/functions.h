// Transcendental functions in every lane, to within two units in the last place.
#pragma once

#include "simd/simd.h"

namespace ggnb::GGNB_TARGET {

// Horner's rule; the highest power's coefficient comes first.
template <int count>
GGNB_INLINE Floats polynomial(Floats x, const float (&coefficients)[count]) {
  Floats y = splat(coefficients[0]);
  GGNB_UNROLL
  for (int i = 1; i < count; ++i) y = fma(y, x, splat(coefficients[i]));
  return y;
}

// e^x = 2^n × e^r, where n is the whole number that leaves |r| at most ln(2) / 2.
GGNB_INLINE Floats exp(Floats x) {
  const Ints vanishes = x < -104.0f;
  x = min(splat(89), Floats(Ints(x) & ~vanishes));
  const Floats rounder = splat(0x1.8p23f), rounded = fma(x, splat(1.44269504f), rounder);
  const Floats n = rounded - rounder;
  const Floats r = fma(n, splat(-0x1.7f7d1cp-20f), fma(n, splat(-0x1.62e4p-1f), x));
  const Floats near =
      polynomial(r, {1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, .5f, 1, 1});
  // In two factors, because 2^n itself may be out of range.
  const Uints whole = Uints(rounded) - Uints(rounder), half = Uints(Ints(whole) >> 1);
  const Floats y = near * Floats((half + 127) << 23) * Floats((whole - half + 127) << 23);
  return Floats(Ints(y) & ~vanishes);
}

GGNB_INLINE Floats tanh(Floats x) {
  const Floats series =
      polynomial(x * x, {-1382 / 155925.f, 62 / 2835.f, -17 / 315.f, 2 / 15.f, -1 / 3.f, 1});
  return abs(x) < 0.35f ? x * series : 1 - 2 / (exp(2 * x) + 1);
}

}  // namespace ggnb::GGNB_TARGET
