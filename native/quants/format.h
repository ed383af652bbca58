// Every block format comes down to signed bytes in groups: value = quant × scale + minimum.
// Decoding and the integer matmuls are written once over that. A specialisation of `Format` has:
//
//   quants(block, at)               the kBytes quants from `at`, a multiple of kBytes, on
//   scales(block, scale, minimum)   one of each for every group; minima only if it has them
#pragma once

#include "core/types.h"
#include "simd/simd.h"

namespace ggnb::GGNB_TARGET::narrow {

template <Type type>
struct Format;

template <int group, bool minima = false>
struct Groups {
  static constexpr int kGroup = group;
  static constexpr bool kMinima = minima;
  // A format may raise this if its quants span fewer than 128 values, for a quicker dot product.
  static constexpr int kLowest = -128;
};

// Blocks that have one scale, an f16 at `offset`, which is repeated for each 32 values.
template <int values, int offset = 0>
struct OneScale : Groups<32> {
  static GGNB_INLINE void scales(const uint8_t* block, float* scale, float*) {
    const float all = offset ? half_at(block + offset) : first_half(block);
    for (int g = 0; g < values / 32; ++g) scale[g] = all;
  }
};

// Values in runs of 32, where each run takes the next `bits` bits of the same 32 bytes.
template <int bits>
GGNB_INLINE Bytes planes(const uint8_t* p, int at) {
  constexpr int kRuns = 8 / bits;
  const Bytes packed = load<Bytes>(p + at / (32 * kRuns) * 32 + at % 32);
  return field(packed, at / 32 % kRuns * bits, (1 << bits) - 1);
}

// A vector made of eight quants at a time. `eight(n)` gives values 8n to 8n + 7 of the block.
template <class Eight>
GGNB_INLINE Bytes by_eights(int at, const Eight& eight) {
  Longs quants;
  GGNB_UNROLL
  for (int i = 0; i < kBytes / 8; ++i) quants[i] = eight(at / 8 + i);
  return Bytes(quants);
}

}  // namespace ggnb::GGNB_TARGET::narrow
