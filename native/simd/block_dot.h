// The products of quantised rows with one column that is rounded to 8 bits.
#pragma once

#include "quants/format.h"
#include "simd/streams.h"

namespace ggnb::GGNB_TARGET::narrow {

template <Type type>
class BlockDot {
 public:
  static void run(const Panel& panel, const void* column, uint8_t* out) {
    const RoundedColumn x(column, panel.depth);
    const int64_t blocks = panel.depth / kBlock;
    for_streams(panel, out, [&](const Streams& rows, float* totals) {
      Sum sums[kStreams];
      for (int64_t i = 0; i < blocks; ++i) {
        if constexpr (kBlock == 32) {
          GGNB_UNROLL
          for (int s = 0; s < kStreams; ++s) add(sums[s], rows[s] + i * kSize, x, i);
        } else {  // a long block is work enough for one turn of a loop
          GGNB_ROLLED
          for (int s = 0; s < kStreams; ++s) add(sums[s], rows[s] + i * kSize, x, i);
        }
      }
      GGNB_UNROLL
      for (int s = 0; s < kStreams; ++s) totals[s] = sum(sums[s].lanes) + sums[s].offset;
    });
  }

 private:
  using F = Format<type>;
  static constexpr int kBlock = info(type).block, kSize = info(type).size;
  static constexpr int kGroups = kBlock / F::kGroup;

  struct Sum {
    Floats lanes = {};
    float offset = 0;
  };

  // Adds a row's block `i`.
  static GGNB_INLINE void add(Sum& total, const uint8_t* block, const RoundedColumn& x, int64_t i) {
    fetch_ahead<kSize>(block);
    float scale[kGroups], minimum[kGroups];
    F::scales(block, scale, minimum);
    GGNB_UNROLL
    for (int at = 0; at < kBlock; at += kBytes) {
      const Ints products = multiply(F::quants(block, at), x, i * kBlock + at);
      const Floats factor =
          lane_scales(scale + at / F::kGroup) * x.scales[i * (kBlock / 32) + at / 32];
      total.lanes = fma(to_floats(products), factor, total.lanes);
    }
    if constexpr (F::kMinima && kGroups == 1) total.offset += *minimum * x.sums[i];
    for (int g = 0; F::kMinima && g + kLanes <= kGroups; g += kLanes) {
      total.lanes =
          fma(load<Floats>(minimum + g), load<Floats>(x.sums + i * kGroups + g), total.lanes);
    }
  }

  // Σ q × x = Σ (q - lowest) × x + lowest × Σ x, and the last term is the same for every row.
  static GGNB_INLINE Ints multiply(Bytes quants, const RoundedColumn& x, int64_t at) {
    const Bytes column = load<Bytes>(x.quants + at);
    if constexpr (F::kLowest == -128 && !kUnsigned) return dot_bytes(quants, column);
    const Ints start = F::kLowest ? load<Ints>(x.corrections + (at >> 2)) : Ints{};
    return dot_small(start, quants + uint8_t{-F::kLowest}, column);
  }

  // The scale for each lane of products, which may span two groups.
  static GGNB_INLINE Floats lane_scales(const float* scale) {
    if constexpr (kBytes <= F::kGroup) return splat(*scale);
    Ints lane;
    GGNB_UNROLL
    for (int i = 0; i < kLanes; ++i) lane[i] = i;
    return lane < kLanes / 2 ? splat(scale[0]) : splat(scale[1]);
  }
};

}  // namespace ggnb::GGNB_TARGET::narrow
