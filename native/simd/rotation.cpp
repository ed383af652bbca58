// The two loops of RoPE.
#include "simd/target.h"

namespace ggnb::GGNB_TARGET {
namespace {

constexpr int kDoubles = kLanes / 2;
constexpr double kLargestAngle = 0x1p24;  // whose count of quarter turns times kQuarter[0] is exact
// π/2 in two parts. The first has 28 bits.
constexpr double kQuarter[] = {0x1.921fb54p0, 0x1.10b4611a62633p-30};

// Within 10^-15 of each, from an angle's rest after whole quarter turns.
GGNB_INLINE void cosine_and_sine(Doubles angle, Doubles& cosine, Doubles& sine) {
  const Doubles rounded = angle * 0.6366197723675814 + 0x1.8p52, turns = rounded - 0x1.8p52;
  const Doubles rest = angle - turns * kQuarter[0] - turns * kQuarter[1], square = rest * rest;
  const Doubles one = Doubles{} + 1;
  Doubles even = one, odd = one;  // Taylor's series, from the inside out
  GGNB_UNROLL
  for (int n = 16; n > 0; n -= 2) {
    even = fma(square * (-1.0 / (n * (n - 1))), even, one);
    odd = fma(square * (-1.0 / (n * (n + 1))), odd, one);
  }
  const Longs quarters = Longs(rounded), c = Longs(even), s = Longs(odd * rest);
  const Longs exchange = (c ^ s) & -(quarters & 1);
  cosine = Doubles(c ^ exchange ^ ((quarters + 1) & 2) << 62);
  sine = Doubles(s ^ exchange ^ (quarters & 2) << 62);
}

// Each lane of `x` in its neighbour's place.
GGNB_INLINE Floats exchanged(Floats x) { return Floats(Longs(x) << 32 | Longs(x) >> 32); }

}  // namespace

void sinusoids(const double* angles, int64_t count, double* cosines, double* sines) {
  int64_t i = 0;
  for (Doubles cosine, sine; i + kDoubles <= count; i += kDoubles) {
    cosine_and_sine(load<Doubles>(angles + i), cosine, sine);
    store(cosines + i, cosine), store(sines + i, sine);
  }
  for (int64_t j = 0; j < count; ++j) {
    if (j < i && __builtin_fabs(angles[j]) < kLargestAngle) continue;
    cosines[j] = __builtin_cos(angles[j]), sines[j] = __builtin_sin(angles[j]);
  }
}

void rotate(float* x, int64_t pairs, bool adjacent, const float* cosines, const float* sines) {
  const int64_t step = adjacent ? 2 : 1, partner = adjacent ? 1 : pairs;
  const auto turned = [&](auto own, auto other, int64_t at) GGNB_INLINED {
    return own * load<decltype(own)>(cosines + at) + other * load<decltype(own)>(sines + at);
  };
  int64_t i = 0;
  for (; i + kLanes <= pairs * step; i += kLanes) {
    const Floats a = load<Floats>(x + i);
    if (adjacent) {
      store(x + i, turned(a, exchanged(a), i));
    } else {
      const Floats b = load<Floats>(x + i + partner);
      store(x + i, turned(a, b, i)), store(x + i + partner, turned(b, a, i + partner));
    }
  }
  for (; i < pairs * step; i += step) {
    const float a = x[i], b = x[i + partner];
    x[i] = turned(a, b, i), x[i + partner] = turned(b, a, i + partner);
  }
}

}  // namespace ggnb::GGNB_TARGET
