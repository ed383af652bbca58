// Normalising by a row's length, and by the statistics of a group of channels.
#include "kernels/arithmetic.h"
#include "kernels/dense.h"

namespace ggnb {
namespace {

void l2_norm(const Node& node) {
  const Tensor& a = node.src(0);
  generate_rows(node, [&](Row r) {
    const double square = sum_of(a.ne[0], [&](int64_t i) { return a.get(i, r) * a.get(i, r); });
    const double length = std::fmax(std::sqrt(square), node.real(0));
    return [&a, r, length](int64_t i) { return a.get(i, r) / length; };
  });
}

void group_norm(const Node& node) {
  const Four& ne = node.dst.ne;
  require(node.integer(0) > 0, "there must be a group");
  const Dense values(node, node.src(0));
  const int64_t plane = ne[0] * ne[1], width = ceil_div(ne[2], node.integer(0));
  const int64_t groups = ceil_div(ne[2], width);
  node.for_each(groups * ne[3], 4 * width * plane, [&](int64_t group) {
    const int64_t first = group % groups * width, count = std::min(width, ne[2] - first) * plane;
    float* x = values.span((group / groups * ne[2] + first) * plane, count);
    const double mean = sum_of(count, [&](int64_t i) { return x[i]; }) / count;
    const double square = sum_of(count, [&](int64_t i) { return (x[i] - mean) * (x[i] - mean); });
    const double deviation = std::sqrt(square / count + node.real(1));
    for (int64_t i = 0; i < count; ++i) x[i] = (x[i] - mean) / deviation;
  });
  values.store(node);
}

const Kernel kGroupNorm("GROUP_NORM", group_norm);
const Kernel kL2Norm("L2_NORM", l2_norm);

}  // namespace
}  // namespace ggnb
