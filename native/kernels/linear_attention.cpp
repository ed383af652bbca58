// Recurrences whose state is a square matrix for each head: RWKV, GLA and the delta rule.
#include <deque>

#include "kernels/arithmetic.h"
#include "kernels/recurrence.h"

namespace ggnb {
namespace {

// For ops whose sources are (size, heads, tokens) up to the last, the state. Calls
// `step(input, token, size, state, outputs)`, where `input(slot, index)` points to one head's row.
template <class Step>
void run_heads(const Node& node, int state_slot, const Step& step) {
  std::deque<Dense> sources;
  for (int slot = 0; slot <= state_slot; ++slot) sources.emplace_back(node, node.src(slot));
  const Four& ne = node.src(0).ne;
  const int64_t size = ne[0], heads = ne[1], seqs = node.src(state_slot).ne[1];
  require(seqs > 0, "there must be a sequence");
  const auto input = [&](int slot, int64_t index) { return sources[slot].run(index, size); };
  Recurrence{seqs, ne[2] / seqs, heads, size, size}.run(
      node,
      [&](int64_t seq, int64_t head) {
        return sources.back().run(seq * heads + head, size * size);
      },
      [&](Token t, float* state, float* y) { step(input, t, size, state, y); });
}

void rwkv_wkv6(const Node& node) {
  run_heads(node, 5, [](const auto& input, Token t, int64_t size, float* state, float* y) {
    const float *k = input(0, t.index), *v = input(1, t.index), *r = input(2, t.index);
    const float *bonus = input(3, t.head), *decay = input(4, t.index);
    for (int64_t i = 0; i < size; ++i, state += size) {
      for (int64_t j = 0; j < size; ++j) {
        y[j] += r[i] * (k[i] * v[j] * bonus[i] + state[j]);
        state[j] = state[j] * decay[i] + k[i] * v[j];
      }
    }
  });
}

void gated_linear_attn(const Node& node) {
  const float scale = node.real(0);
  run_heads(node, 4, [&](const auto& input, Token t, int64_t size, float* state, float* y) {
    const float *k = input(0, t.index), *v = input(1, t.index);
    const float *q = input(2, t.index), *gate = input(3, t.index);
    for (int64_t i = 0; i < size; ++i, state += size) {
      for (int64_t j = 0; j < size; ++j) {
        state[j] = state[j] * gate[i] + k[i] * v[j];
        y[j] += q[i] * scale * state[j];
      }
    }
  });
}

void rwkv_wkv7(const Node& node) {
  run_heads(node, 6, [](const auto& input, Token t, int64_t size, float* state, float* y) {
    const float *r = input(0, t.index), *w = input(1, t.index), *k = input(2, t.index);
    const float *v = input(3, t.index), *a = input(4, t.index), *b = input(5, t.index);
    for (int64_t i = 0; i < size; ++i, state += size) {
      const float recalled = inner(state, a, size);
      for (int64_t j = 0; j < size; ++j) state[j] = state[j] * w[j] + v[i] * k[j] + recalled * b[j];
      y[i] = inner(state, r, size);
    }
  });
}

void gated_delta_net(const Node& node) {
  const Tensor &v = node.src(2), &gate = node.src(3), &beta = node.src(4);
  const int64_t size = v.ne[0], heads = v.ne[1], seqs = v.ne[3];
  const Dense states(node, node.src(5));
  const int64_t lanes = Dense::product({size, size, heads, seqs});
  require(lanes > 0, "the state is empty");
  const int64_t slots = node.src(5).size() / lanes;  // more than one only in ggml 0.12's form

  const auto shared = [&](const Tensor& x, Token t, float* spare) {
    require(x.size() > 0 && x.ne[3] <= seqs, "the operands' shapes do not fit together");
    return x.read({t.head % x.ne[1], t.time, t.seq / (seqs / x.ne[3])}, 0, size, spare);
  };
  const auto first = [&](int64_t seq, int64_t head) {
    return states.run(seq * slots * heads + head, size * size);
  };
  const auto step = [&](Token t, float* state, float* y) {
    const Row r{t.head, t.time, t.seq};
    Scratch memory(3 * size);
    float* decay = memory;
    const float *q = shared(node.src(0), t, decay + size),
                *k = shared(node.src(1), t, decay + 2 * size);
    for (int64_t j = 0; j < size; ++j) {
      decay[j] = j && gate.ne[0] == 1 ? decay[0] : std::exp(gate.get(j, r));
    }
    for (int64_t i = 0; i < size; ++i, state += size) {
      for (int64_t j = 0; j < size; ++j) state[j] *= decay[j];
      const float change = (v.get(i, r) - inner(state, k, size)) * beta.get(0, r);
      for (int64_t j = 0; j < size; ++j) state[j] += change * k[j];
      y[i] = inner(state, q, size) / std::sqrt(size);
    }
  };
  Recurrence{seqs, v.ne[2], heads, size, size, node.integer(0), slots > 1}.run(node, first, step);
}

const Kernel kGatedDeltaNet("GATED_DELTA_NET", gated_delta_net);
const Kernel kGatedLinearAttn("GATED_LINEAR_ATTN", gated_linear_attn);
const Kernel kRwkvWkv6("RWKV_WKV6", rwkv_wkv6);
const Kernel kRwkvWkv7("RWKV_WKV7", rwkv_wkv7);

}  // namespace
}  // namespace ggnb
