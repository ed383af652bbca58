// I-quants: indices into a grid of points, or into a table of unevenly spaced levels.
#pragma once

#include "quants/format.h"
#include "quants/grids.h"

namespace ggnb::GGNB_TARGET::narrow {

// Negates the quants whose bits are set. `signs(n)` has the bits of values 8n to 8n + 7.
template <class Signs>
GGNB_INLINE Bytes with_signs(Bytes quants, int at, const Signs& signs) {
  uint32_t bits = 0;
  GGNB_UNROLL
  for (int i = 0; i < kBytes / 8; ++i) bits |= uint32_t{signs(at / 8 + i)} << 8 * i;
  const Bytes negative = bit_mask(bits);
  return (quants ^ negative) - negative;
}

// Seven stored signs, and an eighth that makes the number of negative values even.
GGNB_INLINE uint8_t even_signs(uint32_t bits) {
  return (bits & 127) | __builtin_parity(bits & 127) << 7;
}

// factor × (2s + 1), where s is nibble `n` at `p`.
GGNB_INLINE float odd_scale(float factor, const uint8_t* p, int n) {
  return factor * (2 * (p[n / 2] >> n % 2 * 4 & 15) + 1);
}

// Each 32 values have a word of 4 × 7 signs and a scale nibble; `step` bytes lead to the next.
template <int first, int step, int divisor>
struct SignWords : Groups<32> {
  static GGNB_INLINE Bytes apply_signs(Bytes quants, const uint8_t* block, int at) {
    const uint32_t word = load<uint32_t>(block + first + at / 32 * step);
    return with_signs(quants, at, [&](int n) { return even_signs(word >> n % 4 * 7); });
  }
  static GGNB_INLINE void scales(const uint8_t* block, float* scale, float*) {
    const float factor = half_at(block) / divisor;
    for (int g = 0; g < 8; ++g) scale[g] = odd_scale(factor, block + first + g * step, 7);
  }
};

// A nibble for each group, from byte `first` on.
template <int group, int first, int divisor>
struct ScaleNibbles : Groups<group> {
  static GGNB_INLINE void scales(const uint8_t* block, float* scale, float*) {
    const float factor = half_at(block) / divisor;
    for (int g = 0; g < 256 / group; ++g) scale[g] = odd_scale(factor, block + first, g);
  }
};

template <>
struct Format<Type::iq2_xxs> : SignWords<6, 8, 8> {
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    const auto point = [&](int n) { return kGridIq2Xxs[block[2 + n / 4 * 8 + n % 4]]; };
    return apply_signs(by_eights(at, point), block, at);
  }
};

// Nine bits of index and seven of signs for each eight values.
template <>
struct Format<Type::iq2_xs> : ScaleNibbles<16, 66, 8> {
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    const auto code = [&](int n) { return load<uint16_t>(block + 2 + 2 * n); };
    return with_signs(by_eights(at, [&](int n) { return kGridIq2Xs[code(n) & 511]; }), at,
                      [&](int n) { return even_signs(code(n) >> 9); });
  }
};

// 32 low bytes of indices, 32 bytes of signs, 8 of the indices' top two bits.
template <>
struct Format<Type::iq2_s> : ScaleNibbles<16, 74, 8> {
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    const auto point = [&](int n) {
      return kGridIq2S[block[2 + n] | (block[66 + n / 4] >> n % 4 * 2 & 3) << 8];
    };
    return with_signs(by_eights(at, point), at, [&](int n) { return block[34 + n]; });
  }
};

template <>
struct Format<Type::iq3_xxs> : SignWords<66, 4, 4> {
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    const auto point = [&](int n) { return kGridIq3Xxs[block[2 + n]]; };
    const auto pair = [&](int n) { return point(2 * n) | point(2 * n + 1) << 32; };
    return apply_signs(by_eights(at, pair), block, at);
  }
};

// 64 low bytes of indices, 8 bytes of their ninth bits, 32 of signs.
template <>
struct Format<Type::iq3_s> : ScaleNibbles<32, 106, 1> {
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    const auto point = [&](int n) {
      return kGridIq3S[block[2 + n] | (block[66 + n / 8] >> n % 8 & 1) << 8];
    };
    const auto pair = [&](int n) { return point(2 * n) | point(2 * n + 1) << 32; };
    return with_signs(by_eights(at, pair), at, [&](int n) { return block[74 + n]; });
  }
};

// A point of the one-bit grid moved by ±1/8. In eighths, and 9 too high so that no byte borrows.
GGNB_INLINE uint64_t shifted_point(int index, bool down) {
  return kGridIq1[index] + (down ? 0 : 0x0202020202020202);
}

// 32 low bytes of indices; for each 32 values, 4 × 3 top bits, 3 of scale and the shift's sign.
template <>
struct Format<Type::iq1_s> : Groups<32> {
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    const uint16_t word = load<uint16_t>(block + 34 + at / 32 * 2);
    const auto point = [&](int n) {
      return shifted_point(block[2 + n] | (word >> n % 4 * 3 & 7) << 8, word >> 15);
    };
    return by_eights(at, point) - 9;
  }
  static GGNB_INLINE void scales(const uint8_t* block, float* scale, float*) {
    const float factor = half_at(block) / 8;
    for (int g = 0; g < 8; ++g) scale[g] = factor * (2 * (block[35 + 2 * g] >> 4 & 7) + 1);
  }
};

// 32 low bytes of indices; 32 nibbles of top bits and sign; four words, each with four scales and
// a nibble of the f16 factor.
template <>
struct Format<Type::iq1_m> : Groups<16> {
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    const auto point = [&](int n) {
      const int nibble = block[32 + n / 2] >> n % 2 * 4;
      return shifted_point(block[n] | (nibble & 7) << 8, nibble & 8);
    };
    return by_eights(at, point) - 9;
  }
  static GGNB_INLINE void scales(const uint8_t* block, float* scale, float*) {
    const auto word = [&](int n) { return load<uint16_t>(block + 48 + 2 * n); };
    uint16_t half = 0;
    for (int n = 0; n < 4; ++n) half |= word(n) >> 12 << 4 * n;
    const float factor = half_at(&half) / 8;
    for (int g = 0; g < 16; ++g) scale[g] = factor * (2 * (word(g / 4) >> g % 4 * 3 & 7) + 1);
  }
};

template <>
struct Format<Type::iq4_nl> : OneScale<32> {
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    return lookup(kLevelsIq4, nibbles(block + 2, at));
  }
};

// The factor, the top two bits of eight scales, their nibbles, the quants.
template <>
struct Format<Type::iq4_xs> : Groups<32> {
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    return lookup(kLevelsIq4, nibbles(block + 8 + at / 32 * 16, at));
  }
  static GGNB_INLINE void scales(const uint8_t* block, float* scale, float*) {
    const uint32_t top = load<uint16_t>(block + 2), low = load<uint32_t>(block + 4);
    for (int g = 0; g < 8; ++g) {
      const int six_bits = (low >> 4 * g & 15) | (top >> 2 * g & 3) << 4;
      scale[g] = half_at(block) * (six_bits - 32);
    }
  }
};

}  // namespace ggnb::GGNB_TARGET::narrow
