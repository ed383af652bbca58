// softmax(scale × a + slope × mask) of each row, in which a head's sink takes its share.
#include "kernels/mask.h"

namespace ggnb {
namespace {

void soft_max(const Node& node) {
  const Tensor &a = node.src(0), &dst = node.dst;
  const int64_t count = dst.ne[0];
  node.for_rows(dst, 6 * count, [&](Row r) {
    Scratch spare(count), terms(count);
    float* y = dst.destination(r, spare);
    routines().affine(a.read(r, 0, count, spare), 0, node.real(0), 0, y, count);
    if (node.has(1)) {
      read_mask(node.src(1), r, alibi_slope(node.real(1), r.i2, dst.ne[2]), 0, count, terms);
      routines().arithmetic(Arithmetic::add, y, terms, y, count);
    }
    routines().soft_max(y, count, node.has(2) ? node.src(2).get(r.i2) : -INFINITY);
    dst.write(r, y);
  });
}

const Kernel kSoftMax("SOFT_MAX", soft_max);

}  // namespace
}  // namespace ggnb
