// The codebooks of the I-quants, which are constants of ggml's formats.
#pragma once

#include <cstdint>

#include "core/inline.h"

namespace ggnb {

inline constexpr int8_t kLevelsIq4[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                        1,    13,   25,  38,  53,  69,  89,  113};

// A point has a byte for each coordinate: eight, or four in the three-bit grids.
template <int size>
struct Grid {
  uint64_t points[size];
  GGNB_INLINE uint64_t operator[](int i) const { return points[i]; }
};

extern const Grid<2048> kGridIq1;  // 0, 8 and 16 stand for -1, 0 and 1
extern const Grid<256> kGridIq2Xxs;
extern const Grid<512> kGridIq2Xs;
extern const Grid<1024> kGridIq2S;
extern const Grid<256> kGridIq3Xxs;
extern const Grid<512> kGridIq3S;

}  // namespace ggnb
