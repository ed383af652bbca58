// Choosing the cells that a sparse attention may see.
#include "kernels/arithmetic.h"
#include "kernels/dense.h"

namespace ggnb {
namespace {

void lightning_indexer(const Node& node) {
  const Tensor &weights = node.src(2), &mask = node.src(3);
  const Dense q(node, node.src(0)), k(node, node.src(1));
  const int64_t size = node.src(0).ne[0], heads = weights.ne[0];
  const int64_t cells = node.dst.ne[0], tokens = node.dst.ne[1];
  const int64_t cost = Dense::product({size, heads});
  node.generate(cost, [&](int64_t cell, int64_t token, int64_t, int64_t stream) {
    const float* key = k.run(stream * cells + cell, size);
    const double score = sum_of(heads, [&](int64_t head) {
      const double weight = weights.get(head, token, 0, stream);
      const float* query = q.run((stream * tokens + token) * heads + head, size);
      return std::fmax(inner(query, key, size), 0) * weight;
    });
    return score + mask.get(cell, mask.repeated({token, 0, stream}));
  });
}

void top_k_mask(const Node& node) {
  const Tensor &mask = node.src(0), &top_k = node.src(1), &dst = node.dst;
  const bool scored = node.has(2), blocked = node.has(3);
  const int64_t picks = blocked ? node.src(3).ne[1] : scored ? node.src(2).ne[0] : dst.ne[0];
  node.for_rows(dst, dst.ne[0], [&](Row r) {
    const auto keep = [&](int64_t cell) {
      if (cell >= 0 && cell < dst.ne[0]) dst.set(mask.get(cell, mask.repeated(r)), cell, r);
    };
    for (int64_t i = 0; i < dst.ne[0]; ++i) dst.set(-INFINITY, i, r);
    for (int64_t i = 0; i < top_k.ne[0]; ++i) {
      const int64_t pick = top_k.integer(i, r.i1, r.i2, r.i3);
      if (pick < 0 || pick >= picks) continue;
      if (scored && !(node.src(2).get(pick, r) > -INFINITY)) continue;
      if (!blocked) keep(pick);
      for (int64_t j = 0; blocked && j < node.src(3).ne[0]; ++j) keep(node.src(3).integer(j, pick));
    }
    for (int64_t i = 0; node.has(4) && i < node.src(4).ne[0]; ++i) {
      keep(node.src(4).integer(i, r.i1, r.i2, r.i3));
    }
  });
}

const Kernel kLightningIndexer("LIGHTNING_INDEXER", lightning_indexer);
const Kernel kTopKMask("TOP_K_MASK", top_k_mask);

}  // namespace
}  // namespace ggnb
