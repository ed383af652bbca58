// How a dot product goes through its rows. One column meets each weight once, so memory sets the
// pace, and a core reads several distant runs of bytes faster than one.
#pragma once

#include "simd/target.h"

namespace ggnb::GGNB_TARGET {

constexpr int kStreams = 4;
using Streams = const uint8_t* [kStreams];  // the next row of each

// Asks for what follows the `size` bytes at `p` in their stream, far enough ahead to cross into the
// next page, where the processor's own prefetcher stops.
template <int size>
GGNB_INLINE void fetch_ahead(const uint8_t* p) {
  constexpr int kAhead = 1024;
  GGNB_UNROLL
  for (int line = 0; line < size; line += 64) prefetch(p, line + kAhead);
}

// Stores the totals that `dot(rows, totals)` gives, for all rows. Spare streams repeat the last.
template <class Dot>
GGNB_INLINE void for_streams(const Panel& panel, uint8_t* out, const Dot& dot) {
  const int64_t each = ceil_div(panel.rows, kStreams), last = panel.rows - 1;
  for (int64_t i = 0; i < each; ++i) {
    const auto row = [&](int s) { return s * each + i < last ? s * each + i : last; };
    Streams rows;
    float totals[kStreams];
    GGNB_UNROLL
    for (int s = 0; s < kStreams; ++s) rows[s] = panel.data + row(s) * panel.stride;
    dot(rows, totals);
    GGNB_UNROLL
    for (int s = 0; s < kStreams; ++s) store(out + 4 * row(s), totals[s]);
  }
}

}  // namespace ggnb::GGNB_TARGET
