// (x - centre) / √(mean((x - centre)²) + eps), along each row.
#include "core/kernel.h"
#include "core/routines.h"

namespace ggnb {
namespace {

template <bool centred>
void normalise(const Node& node) {
  const Tensor &a = node.src(0), &dst = node.dst;
  const int64_t count = dst.ne[0];
  const float eps = node.real(0);
  node.for_rows(dst, 2 * count, [&](Row r) {
    Scratch spare(count);
    const float* x = a.read(r, 0, count, spare);
    float* y = dst.destination(r, spare);
    const float centre = centred ? routines().total(x, count) / count : 0;
    const double square = routines().squares(x, centre, count) / count;
    routines().affine(x, centre, 1 / std::sqrt(square + eps), 0, y, count);
    dst.write(r, y);
  });
}

const Kernel kNorm("NORM", normalise<true>);
const Kernel kRmsNorm("RMS_NORM", normalise<false>);

}  // namespace
}  // namespace ggnb
