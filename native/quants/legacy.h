// Blocks with one f16 scale, and in the _1 formats a second f16.
#pragma once

#include "quants/format.h"

namespace ggnb::GGNB_TARGET::narrow {

struct ScaleAndMinimum : Groups<32, true> {
  static GGNB_INLINE void scales(const uint8_t* block, float* scale, float* minimum) {
    *scale = first_half(block), *minimum = first_half(block + 2);
  }
};

// 32 fifth bits, then 16 bytes of nibbles.
GGNB_INLINE Bytes five_bits(const uint8_t* p, int at) {
  return add_where(load<uint32_t>(p) >> at, nibbles(p + 4, at), 16);
}

// A set bit is +1, and a clear one -1.
template <>
struct Format<Type::q1_0> : OneScale<128> {
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    return ~bit_mask(load<uint32_t>(block + 2 + at / 32 * 4) >> at % 32) | 1;
  }
};

// Four consecutive values to a byte.
template <>
struct Format<Type::q2_0> : OneScale<64> {
  static constexpr int kLowest = -1;
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    Uints x;
    GGNB_UNROLL
    for (int i = 0; i < kLanes; ++i) x[i] = block[2 + at / 4 + i];
    return (Bytes(x | x << 6 | x << 12 | x << 18) & 3) - 1;
  }
};

template <>
struct Format<Type::q4_0> : OneScale<32> {
  static constexpr int kLowest = -8;
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    return nibbles(block + 2, at) - 8;
  }
};

template <>
struct Format<Type::q4_1> : ScaleAndMinimum {
  static constexpr int kLowest = 0;
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) { return nibbles(block + 4, at); }
};

template <>
struct Format<Type::q5_0> : OneScale<32> {
  static constexpr int kLowest = -16;
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    return five_bits(block + 2, at) - 16;
  }
};

template <>
struct Format<Type::q5_1> : ScaleAndMinimum {
  static constexpr int kLowest = 0;
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) { return five_bits(block + 4, at); }
};

template <>
struct Format<Type::q8_0> : OneScale<32> {
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    return load<Bytes>(block + 2 + at);
  }
};

// The second f16 is the sum of the values.
template <>
struct Format<Type::q8_1> : OneScale<32> {
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    return load<Bytes>(block + 4 + at);
  }
};

}  // namespace ggnb::GGNB_TARGET::narrow
