// Windows laid out as rows, and the way back.
#include "kernels/sliding.h"

namespace ggnb {
namespace {

void lay_out(const Node& node, const Sliding& sliding) {
  const Tensor& dst = node.dst;
  const int64_t channels = dst.ne[0] / sliding.taps;
  require(sliding.places > 0, "the window has no place");
  const Dense input(node, node.src(1)), out(dst.ne);
  node.for_each(dst.rows(), dst.ne[0], [&](int64_t row) {
    sliding.gather(input, row / sliding.places * channels, channels, row % sliding.places,
                   out.run(row, dst.ne[0]));
  });
  out.store(node);
}

int rank_of(const Node& node) { return node.integer(6) ? 2 : 1; }

void im2col(const Node& node) {
  lay_out(node, Sliding::of(node, rank_of(node), 2, node.src(1).ne.data(), &node.dst.ne[1],
                            node.src(0).ne.data()));
}

void im2col_3d(const Node& node) {
  const Four &input = node.src(1).ne, &ne = node.dst.ne;
  const int64_t channels = node.integer(9);
  require(channels > 0 && input[3] >= channels, "the input lacks channels");
  const int64_t places[] = {ne[1], ne[2], ne[3] / (input[3] / channels)};
  lay_out(node, Sliding::of(node, 3, 3, input.data(), places, node.src(0).ne.data()));
}

// Sums rows of (channels, taps), one for each place of each image, into the planes of `dst`.
void fold(const Node& node, const Sliding& sliding, int64_t channels) {
  const Dense rows(node, node.src(0)), out(node.dst.ne);
  const int64_t image = Dense::product({sliding.places, channels, sliding.taps});
  node.for_each(node.dst.size() / sliding.cells, image / channels, [&](int64_t plane) {
    const float* x = rows.run(plane / channels, image);
    sliding.scatter(out.run(plane, sliding.cells), [&](int64_t place, int64_t tap) {
      return x[(place * channels + plane % channels) * sliding.taps + tap];
    });
  });
  out.store(node);
}

void im2col_back(const Node& node) {
  const int rank = rank_of(node);
  const Four& ne = node.dst.ne;
  fold(node, Sliding::of(node, rank, 2, ne.data(), &node.src(0).ne[1], node.src(1).ne.data()),
       ne[rank]);
}

void col2im_1d(const Node& node) {
  const Four &rows = node.src(0).ne, &ne = node.dst.ne;
  fold(node, Sliding({Slide{ne[0], rows[1], rows[0] / ne[1], node.integer(0), node.integer(2)}}),
       ne[1]);
}

const Kernel kCol2im1d("COL2IM_1D", col2im_1d);
const Kernel kIm2col("IM2COL", im2col);
const Kernel kIm2col3d("IM2COL_3D", im2col_3d);
const Kernel kIm2colBack("IM2COL_BACK", im2col_back);

}  // namespace
}  // namespace ggnb
