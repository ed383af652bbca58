// The loop that the recurrent ops share. Each writes its outputs and then its states.
#pragma once

#include "kernels/dense.h"

namespace ggnb {

// One token of one head. `index` counts the heads of all tokens of all sequences.
struct Token {
  int64_t seq, time, head, index;
};

// Each head has a state of `rows` × `columns`, and gives `rows` outputs for each token.
struct Recurrence {
  int64_t seqs, tokens, heads, rows, columns;
  int64_t snapshots = 1;  // how many of the last states are kept
  bool oldest_first = false;

  // `first(seq, head)` points to a first state, and `step(token, state, outputs)` advances one.
  template <class First, class Step>
  void run(const Node& node, const First& first, const Step& step) const {
    const int64_t size = Dense::product({rows, columns});
    const int64_t outputs = Dense::product({seqs, tokens, heads, rows});
    require(snapshots > 0 &&
                outputs + Dense::product({snapshots, seqs, heads, size}) == node.dst.size(),
            "the operands' shapes do not fit together");
    const Dense out(node.dst.ne);
    node.for_each(seqs * heads, Dense::product({tokens, size}), [&](int64_t lane) {
      const int64_t seq = lane / heads, head = lane % heads;
      const auto snapshot = [&](int64_t age) {
        const int64_t slot = oldest_first ? snapshots - 1 - age : age;
        return out.span(outputs + (slot * seqs * heads + lane) * size, size);
      };
      float* state = snapshot(0);
      std::copy_n(first(seq, head), size, state);
      for (int64_t time = 0; time < tokens; ++time) {
        const Token token{seq, time, head, (seq * tokens + time) * heads + head};
        step(token, state, out.run(token.index, rows));
        const int64_t age = tokens - 1 - time;
        if (age > 0 && age < snapshots) std::copy_n(state, size, snapshot(age));
      }
    });
    out.store(node);
  }
};

}  // namespace ggnb
