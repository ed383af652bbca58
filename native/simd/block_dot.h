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
      int64_t i = 0;
      // Short blocks go two of each row at a time, which is about a cache line.
      for (; kBlock == 32 && i + 2 <= blocks; i += 2) {
        GGNB_UNROLL
        for (int s = 0; s < kStreams; ++s) {
          const uint8_t* block = rows[s] + i * kSize;
          fetch_ahead<2 * kSize>(block);
          add(sums[s], block, x, i), add(sums[s], block + kSize, x, i + 1);
        }
      }
      for (; i < blocks; ++i) {
        const auto add_next = [&](int s) GGNB_INLINED {
          fetch_ahead<kSize>(rows[s] + i * kSize);
          add(sums[s], rows[s] + i * kSize, x, i);
        };
        if constexpr (kBlock == 32) {
          GGNB_UNROLL
          for (int s = 0; s < kStreams; ++s) add_next(s);
        } else {  // a long block is work enough for one turn of a loop
          GGNB_ROLLED
          for (int s = 0; s < kStreams; ++s) add_next(s);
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
  static constexpr bool kOneRounding = info(type).dot == Type::q8_K;  // of the column, for a block

  struct Sum {
    Floats lanes = {};
    float offset = 0;
  };

  // Adds a row's block `i`.
  static GGNB_INLINE void add(Sum& total, const uint8_t* block, const RoundedColumn& x, int64_t i) {
    float scale[kGroups], minimum[kGroups];
    F::scales(block, scale, minimum);
    if constexpr (kOneRounding) {
      GGNB_UNROLL
      for (int g = 0; g < kGroups; g += kLanes)
        store(scale + g, load<Floats>(scale + g) * x.scales[i * 8]);
      asm("" : "+m"(scale));  // a load spreads a value over the lanes for less than a shuffle does
    }
    GGNB_UNROLL
    for (int at = 0; at < kBlock; at += kBytes) {
      const Ints products = multiply(F::quants(block, at), x, i, at);
      Floats factor = lane_scales(scale + at / F::kGroup);
      if constexpr (!kOneRounding) factor *= x.scales[i * (kBlock / 32) + at / 32];
      total.lanes = fma(to_floats(products), factor, total.lanes);
    }
    if constexpr (F::kMinima && kGroups == 1) total.offset += *minimum * x.sums[i];
    for (int g = 0; F::kMinima && g + kLanes <= kGroups; g += kLanes) {
      total.lanes =
          fma(load<Floats>(minimum + g), load<Floats>(x.sums + i * kGroups + g), total.lanes);
    }
  }

  // Σ q × x = Σ (q - lowest) × x + lowest × Σ x, and the last term is the same for every row.
  static GGNB_INLINE Ints multiply(Bytes quants, const RoundedColumn& x, int64_t i, int at) {
    const Bytes column = load<Bytes>(x.quants + i * kBlock + at);
    if constexpr (F::kLowest == -128 && !kUnsigned) return dot_bytes(quants, column);
    const Ints start = F::kLowest ? load<Ints>(x.corrections + i * (kBlock / 4) + at / 4) : Ints{};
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
