// Sums, means and counts.
#include "kernels/arithmetic.h"

namespace ggnb {
namespace {

double row_sum(const Tensor& a, Row r) {
  return sum_of(a.ne[0], [&](int64_t i) { return a.get(i, r); });
}

// Sets the one element of `dst` to the sum of `term(row)` over the rows of the first source.
template <class Term>
void total_over_rows(const Node& node, const Term& term) {
  const Tensor& a = node.src(0);
  const double total = sum_of(a.size() ? a.rows() : 0, [&](int64_t i) {
    node.team.check_in();
    return term(a.row(i));
  });
  node.generate(1, [&](auto...) { return total; });
}

void sum(const Node& node) {
  total_over_rows(node, [&](Row r) { return row_sum(node.src(0), r); });
}

void count_equal(const Node& node) {
  const Tensor &a = node.src(0), &b = node.src(1);
  total_over_rows(node, [&](Row r) {
    return sum_of(a.ne[0], [&](int64_t i) { return a.get(i, r) == b.get(i, r); });
  });
}

template <bool mean>
void sum_rows(const Node& node) {
  const Tensor& a = node.src(0);
  node.generate(a.ne[0], [&](int64_t, int64_t i1, int64_t i2, int64_t i3) {
    return row_sum(a, {i1, i2, i3}) / (mean ? a.ne[0] : 1);
  });
}

void cumsum(const Node& node) {
  const Tensor& a = node.src(0);
  generate_rows(node, [&](Row r) {
    return [&a, r, total = 0.0](int64_t i) mutable { return total += a.get(i, r); };
  });
}

void repeat_back(const Node& node) {
  const Tensor& a = node.src(0);
  const Four& tile = node.dst.ne;
  node.generate(a.size() / node.dst.size(), [&](int64_t i0, int64_t i1, int64_t i2, int64_t i3) {
    double total = 0;
    if (a.size() == 0) return total;
    for (int64_t j3 = i3; j3 < a.ne[3]; j3 += tile[3]) {
      for (int64_t j2 = i2; j2 < a.ne[2]; j2 += tile[2]) {
        for (int64_t j1 = i1; j1 < a.ne[1]; j1 += tile[1]) {
          for (int64_t j0 = i0; j0 < a.ne[0]; j0 += tile[0]) total += a.get(j0, j1, j2, j3);
        }
      }
    }
    return total;
  });
}

const Kernel kCountEqual("COUNT_EQUAL", count_equal);
const Kernel kCumsum("CUMSUM", cumsum);
const Kernel kMean("MEAN", sum_rows<true>);
const Kernel kRepeatBack("REPEAT_BACK", repeat_back);
const Kernel kSum("SUM", sum);
const Kernel kSumRows("SUM_ROWS", sum_rows<false>);

}  // namespace
}  // namespace ggnb
