// The loss, the optimisers' steps, and the ops that take a gradient back through another.
#include "kernels/arithmetic.h"
#include "kernels/dense.h"

namespace ggnb {
namespace {

template <bool silu>
void sigmoid_back(const Node& node) {
  const Tensor &grad = node.src(0), &a = node.src(1);
  node.generate(32, [&](auto... i) {
    const double x = a.get(i...), s = logistic(x);
    return grad.get(i...) * s * (silu ? 1 + x * (1 - s) : 1 - s);
  });
}

double row_dot(const Tensor& a, const Tensor& b, Row r) {
  return sum_of(a.ne[0], [&](int64_t i) { return a.get(i, r) * b.get(i, r); });
}

void rms_norm_back(const Node& node) {
  const Tensor &grad = node.src(0), &x = node.src(1);
  generate_rows(node, [&](Row r) {
    const double square = row_dot(x, x, r) / x.ne[0] + node.real(0);
    const double along = row_dot(x, grad, r) / x.ne[0] / square, size = std::sqrt(square);
    return [&, r, along, size](int64_t i) { return (grad.get(i, r) - x.get(i, r) * along) / size; };
  });
}

void soft_max_back(const Node& node) {
  const Tensor &grad = node.src(0), &y = node.src(1);
  generate_rows(node, [&](Row r) {
    return [&, r, mean = row_dot(grad, y, r)](int64_t i) {
      return node.real(0) * y.get(i, r) * (grad.get(i, r) - mean);
    };
  });
}

void get_rows_back(const Node& node) {
  const Tensor &grad = node.src(0), &dst = node.dst;
  const Dense out(dst.ne);
  for (int64_t row = 0; row < node.src(1).ne[0]; ++row) {
    node.team.check_in();
    float* to = out.run(node.index(1, dst.ne[1], row), dst.ne[0]);
    for (int64_t i = 0; i < dst.ne[0]; ++i) to[i] += grad.get(i, row);
  }
  out.store(node);
}

// ln Σ exp of a row.
double log_total(const Tensor& a, Row r) {
  double top = -INFINITY;
  for (int64_t i = 0; i < a.ne[0]; ++i) top = std::fmax(top, a.get(i, r));
  return top + std::log(sum_of(a.ne[0], [&](int64_t i) { return std::exp(a.get(i, r) - top); }));
}

void cross_entropy_loss(const Node& node) {
  const Tensor &logits = node.src(0), &labels = node.src(1);
  const double total = sum_of(logits.size() ? logits.rows() : 0, [&](int64_t row) {
    node.team.check_in();
    const Row r = logits.row(row);
    const double shift = log_total(logits, r);
    return sum_of(logits.ne[0],
                  [&](int64_t i) { return labels.get(i, r) * (shift - logits.get(i, r)); });
  });
  node.generate(1, [&](auto...) { return total / logits.rows(); });
}

void cross_entropy_loss_back(const Node& node) {
  const Tensor &logits = node.src(1), &labels = node.src(2);
  const double share = node.src(0).get(0) / node.dst.rows();
  generate_rows(node, [&](Row r) {
    return [&, r, shift = log_total(logits, r)](int64_t i) {
      return (std::exp(logits.get(i, r) - shift) - labels.get(i, r)) * share;
    };
  });
}

// The `count` numbers of an optimiser, in whatever shape its source `slot` has them.
template <int count>
std::array<double, count> settings(const Node& node, int slot) {
  const Tensor& given = node.src(slot);
  require(given.size() == count, "the optimiser has another number of parameters");
  std::array<double, count> values;
  for (int i = 0; i < count; ++i)
    values[i] = given.get(i % given.ne[0], given.row(i / given.ne[0]));
  return values;
}

void opt_step_sgd(const Node& node) {
  const auto p = settings<2>(node, 2);
  const double rate = p[0], keep = 1 - rate * p[1];
  const Tensor& grad = node.src(1);
  node.generate(4, [&](auto... i) { return node.dst.get(i...) * keep - rate * grad.get(i...); });
}

void opt_step_adamw(const Node& node) {
  const auto p = settings<7>(node, 4);
  const double rate = p[0], beta1 = p[1], beta2 = p[2], eps = p[3], keep = 1 - rate * p[4];
  const double unbias1 = p[5], unbias2 = p[6];
  const Tensor &grad = node.src(1), &means = node.src(2), &squares = node.src(3);
  node.generate(32, [&](auto... i) {
    const double g = grad.get(i...), m = means.get(i...) * beta1 + g * (1 - beta1);
    const double v = squares.get(i...) * beta2 + g * g * (1 - beta2);
    return node.dst.get(i...) * keep - rate * m * unbias1 / (std::sqrt(v * unbias2) + eps);
  });
}

const Kernel kCrossEntropyLoss("CROSS_ENTROPY_LOSS", cross_entropy_loss);
const Kernel kCrossEntropyLossBack("CROSS_ENTROPY_LOSS_BACK", cross_entropy_loss_back);
const Kernel kGetRowsBack("GET_ROWS_BACK", get_rows_back);
const Kernel kOptStepAdamw("OPT_STEP_ADAMW", opt_step_adamw, 0);
const Kernel kOptStepSgd("OPT_STEP_SGD", opt_step_sgd, 0);
const Kernel kRmsNormBack("RMS_NORM_BACK", rms_norm_back);
const Kernel kSigmoidBack("SIGMOID_BACK", sigmoid_back<false>);
const Kernel kSiluBack("SILU_BACK", sigmoid_back<true>);
const Kernel kSoftMaxBack("SOFT_MAX_BACK", soft_max_back);

}  // namespace
}  // namespace ggnb
