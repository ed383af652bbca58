#include "core/agreement.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

namespace ggnb {
namespace {

constexpr int64_t kTask = 1 << 14;  // elements
constexpr int64_t kSample = 32;

using Pair = double __attribute__((vector_size(16)));

void merge(Agreement& total, const Agreement& part) {
  total.excess = std::max(total.excess, part.excess);
  total.error += part.error, total.energy += part.energy;
  total.pull += part.pull, total.weight += part.weight;
  total.degenerate |= part.degenerate;
}

// Twice the median of a sample of the sizes, which a few huge ones do not move.
double typical(const float* row, int64_t count) {
  float sample[2 * kSample];
  int taken = 0;
  for (int64_t i = 0; i < count; i += std::max<int64_t>(count / kSample, 1)) {
    sample[taken++] = std::fabs(row[i]);
  }
  std::nth_element(sample, sample + taken / 2, sample + taken);
  return 2.0 * sample[taken / 2];
}

double shared_limit(const float* row, int64_t count, const Bound& bound) {
  if (!bound.mean && !bound.typical && !bound.largest) return bound.floor;
  double total = 0;
  float largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    total += std::fabs(row[i]), largest = std::max(largest, std::fabs(row[i]));
  }
  if (!std::isfinite(total)) return bound.floor;
  const double mean = total / count;
  const double usual = bound.typical ? std::min(mean, typical(row, count)) : 0;
  return bound.floor + bound.mean * mean + bound.typical * usual + bound.largest * largest;
}

// Two elements at a time. A NaN or an infinity spoils the sums.
Agreement sums(const float* actual, const float* expected, int64_t count, const Bound& bound) {
  const double shared = shared_limit(expected, count, bound);
  Pair excess{}, error{}, energy{}, pull{}, weight{};
  const auto add = [&](Pair a, Pair e) {
    const Pair difference = a - e, inverse = 1 / (shared + bound.own * (e < 0 ? -e : e));
    const Pair signed_excess = difference * inverse, scaled = e * inverse;
    const Pair square = signed_excess * signed_excess;
    excess = square > excess ? square : excess;
    error += difference * difference, energy += e * e;
    pull += signed_excess * scaled, weight += scaled * scaled;
  };
  for (int64_t i = 0; i + 1 < count; i += 2) {
    add(Pair{actual[i], actual[i + 1]}, Pair{expected[i], expected[i + 1]});
  }
  if (count % 2) add(Pair{actual[count - 1], 0}, Pair{expected[count - 1], 0});
  const auto total = [](Pair pair) { return pair[0] + pair[1]; };
  return {std::sqrt(std::max(excess[0], excess[1])),
          total(error),
          total(energy),
          total(pull),
          total(weight),
          total(energy) == 0};
}

Agreement of_row(const float* actual, const float* expected, int64_t count, const Bound& bound) {
  Agreement row = sums(actual, expected, count, bound);
  if (std::isfinite(row.error)) return row;
  std::vector<float> a(actual, actual + count), e(expected, expected + count);
  for (int64_t i = 0; i < count; ++i) {
    if (a[i] == e[i] && std::isinf(e[i])) a[i] = e[i] = 0;
  }
  row = sums(a.data(), e.data(), count, bound);
  if (!std::isfinite(row.error)) row.excess = INFINITY;
  row.degenerate = true;
  return row;
}

}  // namespace

Agreement agreement(const Tensor& actual, const Tensor& expected, Bound bound, Team& team) {
  require(actual.ne == expected.ne, "the shapes differ");
  require(bound.floor > 0, "a limit must be positive");
  Agreement total;
  if (!actual.size()) return total;
  const int64_t count = actual.ne[0], step = ceil_div(kTask, count);
  std::vector<Agreement> parts(ceil_div(actual.rows(), step));
  team.for_each(parts.size(), [&](int64_t task) {
    const std::unique_ptr<float[]> spare(new float[2 * count]);
    for (int64_t i = task * step; i < std::min(actual.rows(), (task + 1) * step); ++i) {
      const Row row = actual.row(i);
      const float *a = actual.read(row, &spare[0]), *e = expected.read(row, &spare[count]);
      merge(parts[task], of_row(a, e, count, bound));
    }
  });
  for (const Agreement& part : parts) merge(total, part);
  return total;
}

}  // namespace ggnb
