// Walks a result in pieces of rows that fit on the stack.
#pragma once

#include "core/kernel.h"

namespace ggnb {

// A piece of a row, with room for its values where they are not stored as f32.
struct RowSpan {
  static constexpr int64_t kMost = 2048;
  using Buffer = std::array<float, kMost>;

  Row row;
  int64_t first, count;

  const float* read(const Tensor& t, Buffer& spare, int64_t shift = 0) const {
    return t.read(row, first + shift, count, spare.data());
  }

  // Stores what `compute(values)` leaves in `values`.
  template <class Compute>
  void write(const Tensor& t, const Compute& compute) const {
    Buffer spare;
    float* values = t.destination(row, first, count, spare.data());
    compute(values);
    t.write(row, first, count, values);
  }
};

// Calls `task(span)` in parallel over all of `t`, where an element takes about `cost` operations.
template <class Task>
void for_spans(const Node& node, const Tensor& t, int64_t cost, const Task& task) {
  constexpr int64_t kMost = RowSpan::kMost;
  const int64_t pieces = ceil_div(t.ne[0], kMost);
  node.for_each(t.rows() * pieces, std::min(t.ne[0], kMost) * cost + Node::kRowCost,
                [&](int64_t i) {
                  const int64_t first = i % pieces * kMost;
                  task(RowSpan{t.row(i / pieces), first, std::min(kMost, t.ne[0] - first)});
                });
}

// Sets `dst` from source 0 with `apply(x, y, count)`.
template <class Apply>
void map_spans(const Node& node, int64_t cost, const Apply& apply) {
  for_spans(node, node.dst, cost, [&](const RowSpan& span) {
    RowSpan::Buffer spare;
    const float* x = span.read(node.src(0), spare);
    span.write(node.dst, [&](float* y) { apply(x, y, span.count); });
  });
}

}  // namespace ggnb
