#include "core/stats.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/routines.h"

namespace ggnb {
namespace {

constexpr int64_t kChunk = 4096;  // values that are decoded at once, within the first cache level
constexpr int64_t kTask = 16 * kChunk, kTasksAtOnce = 4096;

// Where it is wider than a double, squares of large f64 values do not overflow.
using Wide = long double;

struct Summary {
  int64_t finite = 0, nan = 0, pos_inf = 0, neg_inf = 0, zero = 0;
  double min = INFINITY, max = -INFINITY;
  Wide sum = 0, spread = 0;  // Σx, and Σ(x - mean)²

  // Chan, Golub and LeVeque's pairwise update.
  void merge(const Summary& other) {
    if (finite && other.finite) {
      const Wide gap = sum / finite - other.sum / other.finite;
      spread += gap * gap * finite * other.finite / (finite + other.finite);
    }
    finite += other.finite, nan += other.nan, zero += other.zero;
    pos_inf += other.pos_inf, neg_inf += other.neg_inf;
    min = std::min(min, other.min), max = std::max(max, other.max);
    sum += other.sum, spread += other.spread;
  }

  // Counts the values that are not finite, and moves the others to `kept`.
  template <class T>
  void sift(const T* values, int64_t count, T* kept) {
    for (int64_t i = 0; i < count; ++i) {
      const T x = kept[finite] = values[i];
      finite += std::isfinite(x), nan += x != x;
      pos_inf += x == INFINITY, neg_inf += x == -INFINITY;
    }
  }
};

Summary summarise(const float* values, int64_t count, float* spare) {
  Summary s;
  Moments moments = routines().moments(values, count);
  if (std::isfinite(moments.sum)) {
    s.finite = count;
  } else {
    s.sift(values, count, spare);
    if (!s.finite) return s;
    moments = routines().moments(values = spare, s.finite);
  }
  const double shifted = moments.sum - static_cast<double>(values[0]) * s.finite;
  s.min = moments.min, s.max = moments.max, s.zero = moments.zeros, s.sum = moments.sum;
  s.spread = std::max(0.0, moments.squares - shifted * shifted / s.finite);
  return s;
}

Summary summarise(const double* values, int64_t count, double* spare) {
  Summary s;
  s.sift(values, count, spare);
  for (int64_t i = 0; i < s.finite; ++i) {
    s.min = std::min(s.min, spare[i]), s.max = std::max(s.max, spare[i]);
    s.sum += spare[i], s.zero += spare[i] == 0;
  }
  const Wide mean = s.sum / std::max<int64_t>(s.finite, 1);
  for (int64_t i = 0; i < s.finite; ++i) s.spread += (spare[i] - mean) * (spare[i] - mean);
  return s;
}

// The same elements in the order of their addresses, in rows that are as long as can be.
Tensor flattened(Tensor t) {
  const int first_free = is_quantised(t.type);
  const auto stride = [&](int axis) { return t.ne[axis] == 1 ? INT64_MAX : t.nb[axis]; };
  for (int a = first_free; a < 4; ++a) {
    for (int b = a + 1; b < 4; ++b) {
      if (stride(b) < stride(a)) std::swap(t.ne[a], t.ne[b]), std::swap(t.nb[a], t.nb[b]);
    }
  }
  for (int axis = 1; axis < 4 && t.nb[axis] == t.ne[0] / info(t.type).block * t.nb[0]; ++axis) {
    t.ne[0] *= std::exchange(t.ne[axis], 1);
  }
  return t;
}

// Elements `first` to `first + count`, counted across rows.
const float* gather(const Tensor& t, int64_t first, int64_t count, float* spare) {
  if (first % t.ne[0] + count <= t.ne[0]) {
    return t.read(t.row(first / t.ne[0]), first % t.ne[0], count, spare);
  }
  for (int64_t done = 0, part; done < count; done += part) {
    const int64_t i0 = (first + done) % t.ne[0];
    part = std::min(count - done, t.ne[0] - i0);
    t.read_into(t.row((first + done) / t.ne[0]), i0, part, spare + done);
  }
  return spare;
}

const double* gather(const Tensor& t, int64_t first, int64_t count, double* spare) {
  for (int64_t i = 0; i < count; ++i) {
    spare[i] = t.get((first + i) % t.ne[0], t.row((first + i) / t.ne[0]));
  }
  return spare;
}

template <class T>
Summary summarise_task(const Tensor& t, int64_t task) {
  alignas(64) T spare[kChunk];
  Summary summary;
  const int64_t end = std::min(t.size(), (task + 1) * kTask);
  for (int64_t first = task * kTask; first < end; first += kChunk) {
    const int64_t count = std::min(kChunk, end - first);
    summary.merge(summarise(gather(t, first, count, spare), count, spare));
  }
  return summary;
}

}  // namespace

Stats stats(const Tensor& tensor, Team& team) {
  const Tensor t = tensor.size() ? flattened(tensor) : tensor;
  const bool wide = t.type == Type::f64 || t.type == Type::i32 || t.type == Type::i64;
  const auto summarise = wide ? summarise_task<double> : summarise_task<float>;
  const int64_t tasks = ceil_div(t.size(), kTask);
  Summary s;
  for (int64_t first = 0; first < tasks; first += kTasksAtOnce) {
    std::vector<Summary> parts(std::min(kTasksAtOnce, tasks - first));
    team.for_each(parts.size(), [&](int64_t i) { parts[i] = summarise(t, first + i); });
    for (const Summary& part : parts) s.merge(part);
  }
  Stats result{NAN, NAN, NAN, NAN, static_cast<double>(s.sum), s.nan, s.pos_inf, s.neg_inf, s.zero};
  if (s.finite) {
    // Adding zero turns -0 into 0; which of the two a minimum keeps differs between targets.
    result.min = s.min + 0.0, result.max = s.max + 0.0;
    result.mean = std::clamp(static_cast<double>(s.sum / s.finite), s.min, s.max) + 0.0;
    result.deviation = s.min == s.max ? 0 : static_cast<double>(std::sqrt(s.spread / s.finite));
  }
  return result;
}

void decode(Type type, const uint8_t* from, float* to, int64_t count, Team& team) {
  // A task fills a huge page, so that two threads seldom wait for the same page fault.
  constexpr int64_t kStep = 1 << 19;
  team.for_each(ceil_div(count, kStep), [&](int64_t task) {
    const int64_t first = task * kStep;
    codec(type).decode(from + bytes_of(type, first), to + first, std::min(kStep, count - first));
  });
}

}  // namespace ggnb
