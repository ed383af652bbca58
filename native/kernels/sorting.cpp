// Ops whose results are positions. A NaN ranks last in every order.
#include <tuple>

#include "core/kernel.h"

namespace ggnb {
namespace {

// Writes the first positions of each row in ascending order of `sign` times the value.
void rank(const Node& node, double sign, bool swap_first_two) {
  struct Entry {
    bool nan;
    double key;
    int64_t position;
    bool operator<(const Entry& other) const {
      return std::tie(nan, key, position) < std::tie(other.nan, other.key, other.position);
    }
  };
  const Tensor &a = node.src(0), &dst = node.dst;
  const int64_t count = a.ne[0], wanted = dst.ne[0];
  require(a.size() > 0 && wanted <= count, "the rows are too short");
  node.for_rows(dst, 32 * count, [&](Row r) {
    Scratch<Entry> memory(count);
    Entry* entries = memory;
    for (int64_t i = 0; i < count; ++i) {
      const double key = sign * a.get(i, r);
      entries[i] = {std::isnan(key), std::isnan(key) ? 0 : key, i};
    }
    std::partial_sort(entries, entries + wanted, entries + count);
    if (swap_first_two && wanted > 1) std::swap(entries[0], entries[1]);
    for (int64_t i = 0; i < wanted; ++i) dst.set(entries[i].position, i, r);
  });
}

void argsort(const Node& node) { rank(node, node.integer(0) ? -1 : 1, false); }
void top_k(const Node& node) { rank(node, -1, true); }

void argmax(const Node& node) {
  const Tensor& a = node.src(0);
  node.generate(a.ne[0], [&](int64_t row, auto...) {
    int64_t best = 0;
    double largest = -INFINITY;
    for (int64_t i = 0; i < a.ne[0]; ++i) {
      const double value = std::fmax(a.get(i, row), -INFINITY);
      if (value >= largest) largest = value, best = i;
    }
    return best;
  });
}

const Kernel kArgmax("ARGMAX", argmax);
const Kernel kArgsort("ARGSORT", argsort);
const Kernel kTopK("TOP_K", top_k);

}  // namespace
}  // namespace ggnb
