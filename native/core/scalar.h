// Unaligned access, and the short floating-point formats, one value at a time.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "core/inline.h"

namespace ggnb {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "ggml's formats are little-endian");

template <class T>
GGNB_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
GGNB_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
GGNB_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

GGNB_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
GGNB_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// As x86 converts: NaN and all that is out of range become the lowest integer.
template <class Integer = int32_t>
GGNB_INLINE Integer truncated(double value) {
  constexpr Integer kLowest = std::numeric_limits<Integer>::min();
  return std::fabs(value) < -static_cast<double>(kLowest) ? static_cast<Integer>(value) : kLowest;
}

GGNB_INLINE float from_f16(uint16_t half) {
  const uint32_t sign = uint32_t{half & 0x8000u} << 16, rest = half & 0x7fffu;
  uint32_t bits = (rest << 13) + (112u << 23);
  if (rest >= 0x7c00) bits |= 0x7f800000;
  if (rest < 0x400) bits = bit_cast<uint32_t>(static_cast<float>(rest) * 0x1p-24f);
  return bit_cast<float>(sign | bits);
}

GGNB_INLINE uint16_t to_f16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value), rest = bits & 0x7fffffff;
  const uint32_t sign = bits >> 16 & 0x8000;
  if (rest > 0x7f800000) return sign | 0x7e00;
  if (rest >= 0x47800000) return sign | 0x7c00;
  // Adding a half leaves a subnormal's rounded digits at the end of the sum.
  if (rest < 0x38800000) return sign | (bit_cast<uint32_t>(__builtin_fabsf(value) + 0.5f) & 0x7ff);
  return sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}

GGNB_INLINE float from_bf16(uint16_t half) { return bit_cast<float>(uint32_t{half} << 16); }

GGNB_INLINE uint16_t to_bf16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  if (value != value) return bits >> 16 | 0x40;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Shifted into an f16, an E4M3 number is 2^8 too small.
GGNB_INLINE float from_e4m3(uint8_t byte) {
  return (byte & 0x7f) == 0x7f ? NAN : from_f16((byte & 0x80) << 8 | (byte & 0x7f) << 7) * 256;
}

// Saturates at 448, as ggml does.
GGNB_INLINE uint8_t to_e4m3(float value) {
  if (value != value) return 0x7f;
  const float size = __builtin_fabsf(value);
  const uint32_t bits = bit_cast<uint32_t>(size), sign = bit_cast<uint32_t>(value) >> 24 & 0x80;
  if (size >= 448) return sign | 0x7e;
  if (size < 0x1p-6f) return sign | (bit_cast<uint32_t>(size + 0x1p14f) & 0xf);
  return sign | (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
}

}  // namespace ggnb
