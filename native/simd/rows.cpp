// Loops over one row of f32 values.
#include "simd/target.h"

namespace ggnb::GGNB_TARGET {

Moments moments(const float* x, int64_t count) {
  const Doubles origin = low(splat(x[0]));
  Floats least = splat(x[0]), most = least;
  Doubles sums[2] = {}, squares[2] = {};
  Ints zeros = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Floats v = load<Floats>(x + i);
    const Doubles a = low(v), b = high(v);
    least = min(least, v), most = max(most, v), zeros -= v == 0;
    sums[0] += a, squares[0] = fma(a - origin, a - origin, squares[0]);
    sums[1] += b, squares[1] = fma(b - origin, b - origin, squares[1]);
  }
  Moments m{-largest(-least), largest(most), static_cast<int64_t>(sum(to_floats(zeros))),
            sum(sums[0] + sums[1]), sum(squares[0] + squares[1])};
  for (; i < count; ++i) {
    m.min = x[i] < m.min ? x[i] : m.min, m.max = x[i] > m.max ? x[i] : m.max;
    m.zeros += x[i] == 0, m.sum += x[i], m.squares += (x[i] - origin[0]) * (x[i] - origin[0]);
  }
  return m;
}

}  // namespace ggnb::GGNB_TARGET
