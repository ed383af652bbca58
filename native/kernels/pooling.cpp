// Pooling. The parameters are the kind, and then each axis's window, stride and padding.
#include <cfloat>

#include "kernels/sliding.h"

namespace ggnb {
namespace {

Sliding sliding_of(const Node& node, int rank, const Four& lengths, const Four& places) {
  std::array<Slide, 3> axes;
  for (int i = 0; i < rank; ++i) {
    axes[i] = {lengths[i], places[i], node.integer(1 + i), node.integer(1 + rank + i),
               node.integer(1 + 2 * rank + i)};
  }
  return Sliding(axes);
}

bool averages(const Node& node) { return node.integer(0) == 1; }

// The first cell under a window that has its largest value or a NaN; -1 if all are padding.
int64_t largest(const Sliding& sliding, const float* plane, int64_t place) {
  int64_t best = -1;
  sliding.for_taps(place, [&](int64_t, int64_t cell) {
    if (best < 0 || (!std::isnan(plane[best]) && !(plane[cell] <= plane[best]))) best = cell;
  });
  return best;
}

template <int rank>
void pool(const Node& node) {
  const Sliding sliding = sliding_of(node, rank, node.src(0).ne, node.dst.ne);
  const Dense input(node, node.src(0)), out(node.dst.ne);
  node.for_each(node.dst.size(), sliding.taps, [&](int64_t i) {
    const float* plane = input.run(i / sliding.places, sliding.cells);
    if (averages(node)) {
      double total = 0, count = 0;
      sliding.for_taps(i % sliding.places,
                       [&](int64_t, int64_t cell) { total += plane[cell], ++count; });
      out[i] = total / (rank == 2 ? sliding.taps : std::max(count, 1.0));
    } else {
      const int64_t best = largest(sliding, plane, i % sliding.places);
      out[i] = best < 0 ? -FLT_MAX : std::max(plane[best], -FLT_MAX);
    }
  });
  out.store(node);
}

void pool_2d_back(const Node& node) {
  const Sliding sliding = sliding_of(node, 2, node.dst.ne, node.src(0).ne);
  const Dense grads(node, node.src(0)), input(node, node.src(1)), out(node.dst.ne);
  node.for_each(node.dst.size() / sliding.cells, 4 * sliding.cells, [&](int64_t i) {
    const float *grad = grads.run(i, sliding.places), *x = input.run(i, sliding.cells);
    float* plane = out.run(i, sliding.cells);
    if (averages(node)) {
      return sliding.scatter(plane,
                             [&](int64_t place, int64_t) { return grad[place] / sliding.taps; });
    }
    for (int64_t place = 0; place < sliding.places; ++place) {
      if (const int64_t best = largest(sliding, x, place); best >= 0) plane[best] += grad[place];
    }
  });
  out.store(node);
}

const Kernel kPool1d("POOL_1D", pool<1>);
const Kernel kPool2d("POOL_2D", pool<2>);
const Kernel kPool2dBack("POOL_2D_BACK", pool_2d_back);

}  // namespace
}  // namespace ggnb
