// Resampling. Coordinates are worked out in f32, because that decides which pixels ggml reads.
#include "core/kernel.h"

namespace ggnb {
namespace {

constexpr int kNearest = 0, kBilinear = 1, kModeBits = 0xff;
constexpr int kAlignCorners = 1 << 8, kAntialias = 1 << 9;

struct Tap {
  int64_t index;
  double weight;
};

// Keys' kernel with a = -0.75.
double cubic(double d) {
  return d <= 1 ? (1.25 * d - 2.25) * d * d + 1 : -0.75 * (((d - 5) * d + 8) * d - 4);
}

// The pixels that make new pixel `i` along one axis.
std::vector<Tap> taps_of(int64_t i, int64_t old_length, int64_t new_length, int mode) {
  const int inset = (mode & kAlignCorners) && std::min(old_length, new_length) > 1;
  const float factor = static_cast<float>(new_length - inset) / (old_length - inset);
  const float half = mode & kAlignCorners ? 0 : 0.5f, centre = (i + half) / factor;
  const auto inside = [&](int64_t j) { return std::clamp<int64_t>(j, 0, old_length - 1); };
  if ((mode & kModeBits) == kNearest) return {{inside(i / factor), 1}};

  std::vector<Tap> taps;
  if (mode & kAntialias) {
    const float reach = std::max(1.0f, 1 / factor);
    const int64_t end = std::min<int64_t>(centre + reach + half, old_length);
    double total = 0;
    for (int64_t j = std::max<int64_t>(centre - reach + half, 0); j < end; ++j) {
      taps.push_back({j, std::max(1 - std::abs(j - double{centre} + half) / reach, 0.0)});
      total += taps.back().weight;
    }
    for (Tap& tap : taps) tap.weight /= total > 0 ? total : 1;
    return taps;
  }
  const int64_t radius = (mode & kModeBits) == kBilinear ? 1 : 2, left = std::floor(centre - half);
  for (int64_t j = left + 1 - radius; j <= left + radius; ++j) {
    const double distance = std::abs(j - double{centre - half});
    taps.push_back({inside(j), radius == 1 ? 1 - distance : cubic(distance)});
  }
  return taps;
}

void upscale(const Node& node) {
  const Tensor& a = node.src(0);
  require(a.size() > 0, "the operand is empty");
  std::vector<std::vector<Tap>> taps[4];
  for (int axis = 0; axis < 4; ++axis) {
    const int mode = axis < 2 ? node.integer(0) : kNearest;
    for (int64_t i = 0; i < node.dst.ne[axis]; ++i) {
      taps[axis].push_back(taps_of(i, a.ne[axis], node.dst.ne[axis], mode));
    }
  }
  node.generate(64, [&](int64_t i0, int64_t i1, int64_t i2, int64_t i3) {
    const int64_t j2 = taps[2][i2][0].index, j3 = taps[3][i3][0].index;
    double total = 0;
    for (const Tap& y : taps[1][i1]) {
      for (const Tap& x : taps[0][i0])
        total += x.weight * y.weight * a.get(x.index, y.index, j2, j3);
    }
    return total;
  });
}

const Kernel kUpscale("UPSCALE", upscale);

}  // namespace
}  // namespace ggnb
