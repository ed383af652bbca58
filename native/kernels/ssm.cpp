// Mamba's state-space ops.
#include "kernels/arithmetic.h"
#include "kernels/recurrence.h"

namespace ggnb {
namespace {

void ssm_conv(const Node& node) {
  const Tensor &sx = node.src(0), &c = node.src(1);
  node.generate(4 * c.ne[0], [&](int64_t channel, int64_t time, int64_t seq, int64_t) {
    return sum_of(c.ne[0],
                  [&](int64_t i) { return sx.get(time + i, channel, seq) * c.get(i, channel); });
  });
}

void ssm_scan(const Node& node) {
  const Tensor &dt = node.src(2), &A = node.src(3);
  const Dense states(node, node.src(0)), x(node, node.src(1));
  const Dense B(node, node.src(4)), C(node, node.src(5));
  const Four& ne = node.src(1).ne;
  const int64_t size = node.src(0).ne[0], dim = ne[0], heads = ne[1], groups = node.src(4).ne[1];
  require(groups > 0 && heads % groups == 0, "the groups must share the heads evenly");
  require(node.src(0).ne[2] == heads, "each head needs a state");

  const auto first = [&](int64_t seq, int64_t head) {
    return states.run(node.index(6, node.src(0).ne[3], seq) * heads + head, dim * size);
  };
  const auto step = [&](Token t, float* state, float* y) {
    const double raw = dt.get(t.head, t.time, t.seq);
    const double delta = raw > 20 ? raw : std::log1p(std::exp(raw));
    const int64_t group = t.index / (heads / groups);
    const float *b = B.run(group, size), *c = C.run(group, size), *input = x.run(t.index, dim);
    Scratch memory(size);
    float* decay = memory;
    for (int64_t j = 0; j < size; ++j) {
      decay[j] = j && A.ne[0] == 1 ? decay[0] : std::exp(delta * A.get(j, t.head));
    }
    for (int64_t i = 0; i < dim; ++i, state += size) {
      const float push = input[i] * delta;
      for (int64_t j = 0; j < size; ++j) state[j] = state[j] * decay[j] + b[j] * push;
      y[i] = inner(state, c, size);
    }
  };
  Recurrence{ne[3], ne[2], heads, dim, size, node.integer(0)}.run(node, first, step);
}

const Kernel kSsmConv("SSM_CONV", ssm_conv);
const Kernel kSsmScan("SSM_SCAN", ssm_scan);

}  // namespace
}  // namespace ggnb
