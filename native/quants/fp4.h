// Four-bit floats (E2M1). The quants are twice the values, so the scales are halved.
#pragma once

#include "quants/format.h"

namespace ggnb::GGNB_TARGET::narrow {

inline constexpr int8_t kTwiceE2M1[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// The scale is one byte, a power of two.
template <>
struct Format<Type::mxfp4> : Groups<32> {
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    return lookup(kTwiceE2M1, nibbles(block + 1, at));
  }
  static GGNB_INLINE void scales(const uint8_t* block, float* scale, float*) {
    const uint32_t exponent = *block;
    *scale = bit_cast<float>(exponent > 1 ? (exponent - 1) << 23 : 1u << (21 + exponent));
  }
};

// Four E4M3 scales, then eight bytes of nibbles for each. ggml ignores a scale's sign bit, and
// reads 0x7f, though not 0xff, as zero.
template <>
struct Format<Type::nvfp4> : Groups<16> {
  static GGNB_INLINE Bytes quants(const uint8_t* block, int at) {
    const auto eight = [&](int n) { return load<uint64_t>(block + 4 + n / 2 * 8) >> n % 2 * 4; };
    return lookup(kTwiceE2M1, by_eights(at, eight) & 15);
  }
  static GGNB_INLINE void scales(const uint8_t* block, float* scale, float*) {
    for (int g = 0; g < 4; ++g) {
      const uint16_t half = block[g] == 0x7f ? 0 : (block[g] & 0x7f) << 7;
      scale[g] = half_at(&half) * 128;
    }
  }
};

}  // namespace ggnb::GGNB_TARGET::narrow
