// Convolutions in one node. The kernels are source 0 and the input source 1.
#include "kernels/matmul.h"
#include "kernels/sliding.h"

namespace ggnb {
namespace {

constexpr int64_t kPanel = 1 << 20;  // how many values of windows are laid out at a time

Sliding sliding_of(const Node& node, int rank) {
  return Sliding::of(node, rank, rank, node.src(1).ne.data(), node.dst.ne.data(),
                     node.src(0).ne.data());
}

void convolve(const Node& node, int rank, int64_t channels, int64_t outputs) {
  const Sliding sliding = sliding_of(node, rank);
  const Dense kernels(node, node.src(0)), input(node, node.src(1)), out(node.dst.ne);
  const int64_t width = Dense::product({channels, sliding.taps});
  require(outputs > 0, "there must be an output channel");
  const Tensor weights = kernels.matrix(width, outputs);
  const int64_t images = width ? node.dst.size() / sliding.places / outputs : 0;
  for (int64_t image = 0; image < images; ++image) {
    const Tensor planes = out.matrix(sliding.places, outputs, image);
    for (int64_t done = 0; done < sliding.places;) {
      const int64_t count = std::min(sliding.places - done, ceil_div(kPanel, width));
      const Dense rows({width, count, 1, 1});
      node.for_each(count, width, [&](int64_t i) {
        sliding.gather(input, image * channels, channels, done + i, rows.run(i, width));
      });
      matmul(node, rows.tensor(), weights,
             {Type::f32, {count, outputs, 1, 1}, planes.nb, planes.at(done)});
      done += count;
    }
  }
  out.store(node);
}

void conv_2d(const Node& node) { convolve(node, 2, node.src(1).ne[2], node.dst.ne[2]); }
void conv_3d(const Node& node) { convolve(node, 3, node.integer(9), node.integer(11)); }

void conv_2d_dw(const Node& node) {
  const Sliding sliding = sliding_of(node, 2);
  const Dense kernels(node, node.src(0)), input(node, node.src(1));
  const Four& ne = node.dst.ne;
  node.generate(sliding.taps, [&](int64_t x, int64_t y, int64_t channel, int64_t image) {
    const float* kernel = kernels.run(channel, sliding.taps);
    const float* plane = input.run(image * ne[2] + channel, sliding.cells);
    double total = 0;
    sliding.for_taps(y * ne[0] + x,
                     [&](int64_t tap, int64_t cell) { total += kernel[tap] * plane[cell]; });
    return total;
  });
}

// The input's cells are the places, and the result is what the windows cover.
template <int rank>
void conv_transpose(const Node& node) {
  const Four &taps = node.src(0).ne, &places = node.src(1).ne, &ne = node.dst.ne;
  std::array<Slide, 3> axes;
  for (int i = 0; i < rank; ++i) axes[i] = {ne[i], places[i], taps[i], node.integer(0)};
  const Sliding sliding(axes);
  const Dense kernels(node, node.src(0)), input(node, node.src(1)), out(ne);
  const int64_t channels = places[rank], outputs = ne[rank];
  const int64_t width = Dense::product({outputs, sliding.taps});
  for (int64_t image = 0; node.src(1).size() > 0 && image < ne[rank + 1]; ++image) {
    const Tensor weights = transposed(kernels.matrix(width, channels));
    const Tensor cells = transposed(input.matrix(sliding.places, channels, image));
    const Dense windows({width, sliding.places, 1, 1});
    matmul(node, weights, cells, windows.tensor());
    node.for_each(outputs, sliding.places * sliding.taps, [&](int64_t output) {
      sliding.scatter(out.run(image * outputs + output, sliding.cells),
                      [&](int64_t place, int64_t tap) {
                        return windows[place * width + output * sliding.taps + tap];
                      });
    });
  }
  out.store(node);
}

const Kernel kConv2d("CONV_2D", conv_2d);
const Kernel kConv2dDw("CONV_2D_DW", conv_2d_dw);
const Kernel kConv3d("CONV_3D", conv_3d);
const Kernel kConvTranspose1d("CONV_TRANSPOSE_1D", conv_transpose<1>);
const Kernel kConvTranspose2d("CONV_TRANSPOSE_2D", conv_transpose<2>);

}  // namespace
}  // namespace ggnb
