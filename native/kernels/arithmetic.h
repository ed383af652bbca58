// Scalar functions and sums that the plain kernels share.
#pragma once

#include "core/kernel.h"

namespace ggnb {

inline double logistic(double x) { return 1 / (1 + std::exp(-x)); }

// The sum of `term(i)` for each i below `count`.
template <class Term>
double sum_of(int64_t count, const Term& term) {
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += term(i);
  return total;
}

// Eight running sums, which the compiler can keep in vector registers.
inline float inner(const float* a, const float* b, int64_t count) {
  float lanes[8] = {};
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    for (int lane = 0; lane < 8; ++lane) lanes[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < count; ++i) lanes[i % 8] += a[i] * b[i];
  return sum_of(8, [&](int64_t lane) { return lanes[lane]; });
}

// Sets each row of `dst` to `value(i0)`, where `value = prepare(row)`.
template <class Prepare>
void generate_rows(const Node& node, const Prepare& prepare) {
  node.for_rows(node.dst, 8 * node.dst.ne[0], [&](Row r) {
    auto value = prepare(r);
    for (int64_t i = 0; i < node.dst.ne[0]; ++i) node.dst.set(value(i), i, r);
  });
}

}  // namespace ggnb
