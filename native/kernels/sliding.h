// Sliding windows in up to three dimensions, for convolution and pooling.
#pragma once

#include "kernels/dense.h"

namespace ggnb {

// Along one axis of `length` cells, tap j of place i reads i·stride + j·dilation - pad.
struct Slide {
  int64_t length = 1, places = 1, taps = 1, stride = 1, pad = 0, dilation = 1;
};

class Sliding {
 public:
  explicit Sliding(std::array<Slide, 3> axes) : axes_(axes) {
    constexpr int64_t kMost = 1 << 20;
    for (const Slide& s : axes) {
      require(s.stride > 0 && s.stride <= kMost && s.dilation > 0 && s.dilation <= kMost &&
                  s.pad >= 0 && s.pad <= kMost && s.taps > 0,
              "the window, stride, padding or dilation is out of range");
      cells = Dense::product({cells, s.length});
      places = Dense::product({places, s.places});
      taps = Dense::product({taps, s.taps});
    }
  }

  // For an op whose parameters begin with `stored` strides, paddings and dilations.
  static Sliding of(const Node& node, int rank, int stored, const int64_t* lengths,
                    const int64_t* places, const int64_t* taps) {
    std::array<Slide, 3> axes;
    for (int i = 0; i < rank; ++i) {
      axes[i] = {lengths[i],
                 places[i],
                 taps[i],
                 node.integer(i),
                 node.integer(stored + i),
                 node.integer(2 * stored + i)};
    }
    return Sliding(axes);
  }

  // Calls `visit(tap, cell)` for the taps of a place that are not padding. All three are flat.
  template <class Visit>
  void for_taps(int64_t place, const Visit& visit) const {
    if (cells == 0) return;
    const auto& [x, y, z] = axes_;
    const Reach u = reach(x, place % x.places), v = reach(y, place / x.places % y.places);
    const Reach w = reach(z, place / x.places / y.places);
    for (int64_t k = w.first; k < w.end; ++k) {
      for (int64_t j = v.first; j < v.end; ++j) {
        const int64_t row = (w.start + k * z.dilation) * y.length + v.start + j * y.dilation;
        for (int64_t i = u.first; i < u.end; ++i) {
          visit((k * y.taps + j) * x.taps + i, row * x.length + u.start + i * x.dilation);
        }
      }
    }
  }

  // Fills the zeroed `row` with the windows at `place` on some planes of `input`.
  void gather(const Dense& input, int64_t first_plane, int64_t planes, int64_t place,
              float* row) const {
    for (int64_t plane = 0; plane < planes; ++plane, row += taps) {
      const float* x = input.run(first_plane + plane, cells);
      for_taps(place, [&](int64_t tap, int64_t cell) { row[tap] = x[cell]; });
    }
  }

  // Adds `value(place, tap)` to each cell of `plane` that a window covers.
  template <class Value>
  void scatter(float* plane, const Value& value) const {
    for (int64_t place = 0; place < places; ++place) {
      for_taps(place, [&](int64_t tap, int64_t cell) { plane[cell] += value(place, tap); });
    }
  }

  int64_t cells = 1, places = 1, taps = 1;

 private:
  struct Reach {
    int64_t start, first, end;  // the cell of tap 0, and the taps that lie inside
  };

  static Reach reach(const Slide& s, int64_t place) {
    const int64_t start = place * s.stride - s.pad;
    const auto taps_before = [&](int64_t cell) {
      return std::min(s.taps, ceil_div(std::max<int64_t>(cell - start, 0), s.dilation));
    };
    return {start, taps_before(0), taps_before(s.length)};
  }

  std::array<Slide, 3> axes_;
};

}  // namespace ggnb
