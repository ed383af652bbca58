// DeepSeek V4's hyper-connections: several residual streams, mixed before and after each block.
#include "kernels/arithmetic.h"

namespace ggnb {
namespace {

constexpr int kStreams = 4, kCells = kStreams * kStreams, kMostRounds = 10000;

// Divides each row (`step` 1) or column (`step` kStreams) by its sum plus `eps`.
void balance(double* cells, int step, double eps) {
  for (int line = 0; line < kStreams; ++line) {
    double* x = cells + line * (kStreams / step);
    const double total = eps + sum_of(kStreams, [&](int64_t i) { return x[i * step]; });
    for (int i = 0; i < kStreams; ++i) x[i * step] /= total;
  }
}

void comb(const Node& node) {
  const Tensor &mixes = node.src(0), &base = node.src(2);
  const double scale = node.src(1).get(2), eps = node.real(0);
  const int rounds = node.integer(1);
  require(rounds > 0 && rounds <= kMostRounds, "n_iter is out of range");
  require(node.dst.size() == kCells * node.dst.ne[2], "the result has the wrong shape");
  node.for_each(node.dst.ne[2], 100 * rounds, [&](int64_t token) {
    double cells[kCells];
    for (int i = 0; i < kCells; ++i) {
      cells[i] = mixes.get(2 * kStreams + i, token) * scale + base.get(2 * kStreams + i);
    }
    for (double* row = cells; row < cells + kCells; row += kStreams) {
      const double top = *std::max_element(row, row + kStreams);
      for (int i = 0; i < kStreams; ++i) row[i] = std::exp(row[i] - top);
    }
    balance(cells, 1, 0);
    for (double& cell : cells) cell += eps;
    for (int round = 0; round < rounds; ++round) {
      if (round > 0) balance(cells, 1, eps);
      balance(cells, kStreams, eps);
    }
    for (int i = 0; i < kCells; ++i) node.dst.set(cells[i], i % kStreams, i / kStreams, token);
  });
}

void pre(const Node& node) {
  const Tensor &x = node.src(0), &weights = node.src(1);
  const bool gated = node.integer(1);
  node.generate(16 * x.ne[1], [&](int64_t i, int64_t token, auto...) {
    return node.real(0) * sum_of(x.ne[1], [&](int64_t s) {
             const double weight =
                 gated ? logistic(weights.get(i, s, token)) : weights.get(s, token);
             return x.get(i, s, token) * weight;
           });
  });
}

void post(const Node& node) {
  const Tensor &x = node.src(0), &residual = node.src(1), &gains = node.src(2);
  node.generate(8 * residual.ne[1], [&](int64_t i, int64_t stream, int64_t token, int64_t) {
    const auto share = [&](int64_t from) {
      return residual.get(i, from, token) * node.src(3).get(stream, from, token);
    };
    const double mixed =
        node.has(3) ? sum_of(residual.ne[1], share) : residual.get(i, stream, token);
    return x.get(i, token) * gains.get(stream, token) + mixed;
  });
}

const Kernel kComb("DSV4_HC_COMB", comb);
const Kernel kPost("DSV4_HC_POST", post);
const Kernel kPre("DSV4_HC_PRE", pre);

}  // namespace
}  // namespace ggnb
