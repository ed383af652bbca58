// Weights of -1, 0 and 1, with the f16 scale last.
#pragma once

#include "quants/format.h"

namespace ggnb::GGNB_TARGET::narrow {

// Each byte is a base-3 fraction of 256. The first 32 bytes hold five runs of digits, the next 16
// five more, and the last 4 four.
template <>
struct Format<Type::tq1_0> : OneScale<256, 52> {
  static constexpr int kLowest = -1;
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    constexpr uint8_t kPowers[] = {1, 3, 9, 27, 81};
    uint8_t shifted[kBytes];
    for (int part = 0; part < kBytes; part += 16) {
      const int v = at + part;
      if (v < 240) {
        const uint8_t* from = v < 160 ? block + v % 32 : block + 32;
        const uint8_t power = kPowers[v < 160 ? v / 32 : (v - 160) / 16];
        for (int i = 0; i < 16; ++i) shifted[part + i] = from[i] * power;
      } else {
        for (int i = 0; i < 16; ++i) shifted[part + i] = block[48 + i % 4] * kPowers[i / 4];
      }
    }
    const Bytes fraction = load<Bytes>(shifted);
    return Bytes(fraction < 86) - Bytes(fraction > 170);
  }
};

template <>
struct Format<Type::tq2_0> : OneScale<256, 64> {
  static constexpr int kLowest = -1;
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) { return planes<2>(block, at) - 1; }
};

}  // namespace ggnb::GGNB_TARGET::narrow
