// Adds to each row the row that an index names, such as an expert's bias; -1 adds nothing.
#include "kernels/arithmetic.h"

namespace ggnb {
namespace {

void add_id(const Node& node) {
  const Tensor &a = node.src(0), &b = node.src(1);
  generate_rows(node, [&](Row r) {
    const bool skip = node.src(2).integer(r.i1, r.i2) == -1;
    const int64_t id = skip ? 0 : node.index(2, b.ne[1], r.i1, r.i2);
    return [&, r, skip, id](int64_t i) { return skip ? a.get(i, r) : a.get(i, r) + b.get(i, id); };
  });
}

const Kernel kAddId("ADD_ID", add_id);

}  // namespace
}  // namespace ggnb
