// K-quants: 256 values, whose groups have small integer scales under one or two f16 factors.
#pragma once

#include "quants/format.h"

namespace ggnb::GGNB_TARGET::narrow {

// to[i] = factor × the signed byte from[i]
template <int count>
GGNB_INLINE void scale_bytes(float factor, const void* from, float* to) {
  GGNB_UNROLL
  for (int i = 0; i < count; i += kLanes) {
    store(to + i, factor * widen_i8(static_cast<const uint8_t*>(from) + i));
  }
}

constexpr uint64_t each_byte(uint8_t byte) { return byte * 0x0101010101010101u; }

// 16 bytes of scale and minimum nibbles, 64 of quants, the two factors.
template <>
struct Format<Type::q2_K> : Groups<16, true> {
  static constexpr int kLowest = 0;
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    return planes<2>(block + 16, at);
  }
  static GGNB_INLINE void scales(const uint8_t* block, float* scale, float* minimum) {
    for (int g = 0; g < 16; g += 8) {
      const uint64_t both = load<uint64_t>(block + g);
      const uint64_t low = both & each_byte(15), high = both >> 4 & each_byte(15);
      scale_bytes<8>(half_at(block + 80), &low, scale + g);
      scale_bytes<8>(-half_at(block + 82), &high, minimum + g);
    }
  }
};

// 32 bytes of third bits, 64 of low bits, 8 of the scales' nibbles, 4 of their top bits, the
// factor.
template <>
struct Format<Type::q3_K> : Groups<16> {
  static constexpr int kLowest = -4;
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    return (planes<2>(block + 32, at) | Bytes(Shorts(planes<1>(block, at)) << 2)) - 4;
  }
  static GGNB_INLINE void scales(const uint8_t* block, float* scale, float*) {
    const uint64_t low = load<uint64_t>(block + 96), top = load<uint32_t>(block + 104);
    for (int half = 0; half < 2; ++half) {
      const uint64_t tops = (top >> 4 * half | top >> (4 * half + 2) << 32) & each_byte(3);
      const uint64_t sixes = (low >> 4 * half & each_byte(15)) | tops << 4;
      const uint64_t centred = (sixes + each_byte(128 - 32)) ^ each_byte(128);
      scale_bytes<8>(half_at(block + 108), &centred, scale + 8 * half);
    }
  }
};

// The two factors, then eight six-bit scales and minima in 12 bytes: the first four of each whole,
// the last four as nibbles, with their top bits above the first four.
struct SixBitScales : Groups<32, true> {
  static GGNB_INLINE void scales(const uint8_t* block, float* scale, float* minimum) {
    const uint32_t last = load<uint32_t>(block + 12);
    const auto eight = [](uint32_t first, uint32_t nibbles) {
      const uint64_t rest = (nibbles & 0x0f0f0f0f) | (first >> 2 & 0x30303030);
      return (first & 0x3f3f3f3f) | rest << 32;
    };
    const uint64_t scales = eight(load<uint32_t>(block + 4), last);
    const uint64_t minima = eight(load<uint32_t>(block + 8), last >> 4);
    scale_bytes<8>(half_at(block), &scales, scale);
    scale_bytes<8>(-half_at(block + 2), &minima, minimum);
  }
};

template <>
struct Format<Type::q4_K> : SixBitScales {
  static constexpr int kLowest = 0;
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    return planes<4>(block + 16, at);
  }
};

// 32 bytes of fifth bits come before the nibbles.
template <>
struct Format<Type::q5_K> : SixBitScales {
  static constexpr int kLowest = 0;
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    return planes<4>(block + 48, at) | Bytes(Shorts(planes<1>(block + 16, at)) << 4);
  }
};

// 128 bytes of nibbles in runs of 64, 64 of top bits, 16 signed scales, the factor.
template <>
struct Format<Type::q6_K> : Groups<16> {
  static constexpr int kLowest = -32;
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    const Bytes low = field(load<Bytes>(block + at / 128 * 64 + at % 64), at / 64 % 2 * 4, 15);
    return (low | Bytes(Shorts(planes<2>(block + 128, at)) << 4)) - 32;
  }
  static GGNB_INLINE void scales(const uint8_t* block, float* scale, float*) {
    scale_bytes<16>(half_at(block + 208), block + 192, scale);
  }
};

// An f32 scale, the quants, and their sums by sixteens.
template <>
struct Format<Type::q8_K> : Groups<32> {
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    return load<Bytes>(block + 4 + at);
  }
  static GGNB_INLINE void scales(const uint8_t* block, float* scale, float*) {
    for (int g = 0; g < 8; ++g) scale[g] = load<float>(block);
  }
};

}  // namespace ggnb::GGNB_TARGET::narrow
