// Ops that make values rather than transform them.
#include "kernels/arithmetic.h"

namespace ggnb {
namespace {

void fill(const Node& node) {
  generate_rows(node, [&](Row) { return [c = node.real(0)](int64_t) { return c; }; });
}

void arange(const Node& node) {
  const double start = node.real(0), step = node.real(2);
  node.generate(1, [&](int64_t i, auto...) { return start + step * i; });
}

void timestep_embedding(const Node& node) {
  const int64_t half = node.dst.ne[0] / 2;
  const double max_period = node.integer(1);
  node.generate(64, [&](int64_t i, int64_t row, auto...) {
    if (i >= 2 * half) return 0.0;
    const double angle = node.src(0).get(row) * std::pow(max_period, -double(i % half) / half);
    return i < half ? std::cos(angle) : std::sin(angle);
  });
}

const Kernel kArange("ARANGE", arange);
const Kernel kFill("FILL", fill);
const Kernel kTimestepEmbedding("TIMESTEP_EMBEDDING", timestep_embedding);

}  // namespace
}  // namespace ggnb
