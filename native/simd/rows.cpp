// Loops over one row of f32 values.
#include "simd/functions.h"
#include "simd/target.h"

namespace ggnb::GGNB_TARGET {
namespace {

// y = f(x…), a vector at a time. The last is padded, so every element gets the same arithmetic.
template <class Function, class... Inputs>
GGNB_INLINE void map(float* y, int64_t count, const Function& f, const Inputs*... x) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(y + i, f(load<Floats>(x + i)...));
  if (i == count) return;
  const Floats last = f(load_some(x + i, count - i)...);
  for (int lane = 0; i + lane < count; ++lane) y[i + lane] = last[lane];
}

// Folds `add(sum, x)` over the values as doubles. `neutral` is a value that adds nothing.
template <class Add>
GGNB_INLINE double accumulate(const float* x, int64_t count, float neutral, const Add& add) {
  Doubles first = {}, second = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats v =
        i + kLanes <= count ? load<Floats>(x + i) : load_some(x + i, count - i, neutral);
    first = add(first, low(v)), second = add(second, high(v));
  }
  return sum(first + second);
}

}  // namespace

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

void arithmetic(Arithmetic op, const float* a, const float* b, float* y, int64_t count) {
  if (op == Arithmetic::add) map(y, count, [](Floats p, Floats q) { return p + q; }, a, b);
  if (op == Arithmetic::sub) map(y, count, [](Floats p, Floats q) { return p - q; }, a, b);
  if (op == Arithmetic::mul) map(y, count, [](Floats p, Floats q) { return p * q; }, a, b);
  if (op == Arithmetic::div) map(y, count, [](Floats p, Floats q) { return p / q; }, a, b);
}

void affine(const float* x, float centre, float factor, float bias, float* y, int64_t count) {
  const Floats added = splat(bias == 0 ? -0.0f : bias);  // adding -0 keeps the sign of a zero
  map(y, count, [&](Floats v) { return fma(v - centre, splat(factor), added); }, x);
}

double total(const float* x, int64_t count) {
  return accumulate(x, count, 0, [](Doubles sum, Doubles v) { return sum + v; });
}

double squares(const float* x, float centre, int64_t count) {
  const Doubles c = low(splat(centre));
  return accumulate(x, count, centre,
                    [&](Doubles sum, Doubles v) { return fma(v - c, v - c, sum); });
}

void swish(const float* x, float slope, float* y, int64_t count) {
  map(y, count, [&](Floats v) { return v / (1 + exp(v * -slope)); }, x);
}

void soft_max(float* x, int64_t count, float sink) {
  Floats tops = splat(sink);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) tops = max(load<Floats>(x + i), tops);
  const float top = largest(max(load_some(x + i, count - i, sink), tops));
  map(x, count, [&](Floats v) { return exp(v - top); }, x);
  affine(x, 0, 1 / (total(x, count) + exp(splat(sink - top))[0]), 0, x, count);
}

}  // namespace ggnb::GGNB_TARGET
