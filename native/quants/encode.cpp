#include "quants/encode.h"

#include <algorithm>
#include <cfloat>
#include <cstring>
#include <numeric>

#include "core/error.h"
#include "core/routines.h"
#include "core/scalar.h"

namespace ggnb {
namespace {

float reciprocal(float x) { return x != 0 ? 1 / x : 0; }

// The first value of the largest magnitude. NaNs are passed over.
float extreme(const float* x, int count) {
  float found = 0;
  for (int i = 0; i < count; ++i) {
    if (std::fabs(x[i]) > std::fabs(found)) found = x[i];
  }
  return found;
}

// ORs `code(i)` into fields of `bits` bits, where each `run` values share the same `run` bytes.
template <class Code>
void pack(uint8_t* to, int count, int bits, int run, const Code& code) {
  const int shared = run * 8 / bits;
  for (int i = 0; i < count; ++i) {
    to[i / shared * run + i % run] |= (code(i) & ((1 << bits) - 1)) << i % shared / run * bits;
  }
}

// The quants of the four- and five-bit types: (x - low) / scale + bias, truncated.
void store_codes(const float* x, float low, float scale, float bias, int bits, uint8_t* to) {
  const float factor = reciprocal(scale);
  int codes[32];
  for (int i = 0; i < 32; ++i) {
    const float scaled = (x[i] - low) * factor;
    codes[i] = std::isfinite(scaled) ? std::min(truncated(scaled + bias), (1 << bits) - 1) : 0;
  }
  if (bits == 5) pack(to, 32, 1, 1, [&](int i) { return codes[i] >> 4; });
  pack(to + (bits == 5 ? 4 : 0), 32, 4, 16, [&](int i) { return codes[i]; });
}

void encode_centred(const float* x, int bits, uint8_t* block) {
  const int zero = 1 << (bits - 1);
  const float scale = extreme(x, 32) / -zero;
  store(block, to_f16(scale));
  store_codes(x, 0, scale, zero + 0.5f, bits, block + 2);
}

void encode_with_minimum(const float* x, int bits, uint8_t* block) {
  float low = FLT_MAX, high = -FLT_MAX;
  for (int i = 0; i < 32; ++i) low = std::min(low, x[i]), high = std::max(high, x[i]);
  const float scale = (high - low) / ((1 << bits) - 1);
  store(block, to_f16(scale));
  store(block + 2, to_f16(low));
  store_codes(x, low, scale, 0.5f, bits, block + 4);
}

void encode_signs(const float* x, uint8_t* block) {
  float total = 0;
  for (int i = 0; i < 128; ++i) total += std::fabs(x[i]);
  store(block, to_f16(total / 128));
  pack(block + 2, 128, 1, 1, [&](int i) { return x[i] >= 0; });
}

// Q2_0, TQ1_0 and TQ2_0 all round to -1, 0 or 1 times the largest magnitude.
void encode_ternary(Type type, const float* x, uint8_t* block) {
  const float scale = std::fabs(extreme(x, info(type).block)), factor = reciprocal(scale);
  const auto digit = [&](int i) { return truncated(std::round(x[i] * factor)) + 1; };
  store(block + (type == Type::q2_0 ? 0 : info(type).size - 2), to_f16(scale));
  if (type == Type::q2_0) {
    return pack(block + 2, 64, 2, 1, [&](int i) { return std::clamp(digit(i), 0, 3); });
  }
  if (type == Type::tq2_0) return pack(block, 256, 2, 32, digit);
  int first = 0;
  for (const int run : {32, 16, 4}) {
    for (int i = 0; i < run; ++i) {
      int number = 0;
      for (int place = 0; place < 5; ++place) {
        const int at = first + place * run + i;
        number = number * 3 + (at < 256 ? digit(at) & 3 : 0);
      }
      *block++ = ceil_div(number * 256, 243);
    }
    first += 5 * run;
  }
}

// With its scale in place, a block's levels are found by decoding each code in turn.
void encode_fp4(Type type, const float* x, uint8_t* block) {
  const int count = info(type).block, group = type == Type::mxfp4 ? 32 : 16;
  for (int g = 0; g < count / group; ++g) {
    const float top = std::fabs(extreme(x + g * group, group)), sixth = top / 6;
    const int normal = (((bit_cast<int32_t>(sixth) >> 19) + 1) >> 1) - (120 << 3);
    if (type == Type::mxfp4) {
      block[g] = truncated(std::floor(std::log2(top)) + 125);
    } else if (sixth < 0x1p-6f) {
      block[g] = std::min(truncated(sixth * 512 + 0.5f), 7);
    } else {
      block[g] = normal < 15 << 3 ? normal : 0x7e;
    }
  }
  uint8_t* nibbles = block + count / group;
  float levels[64], least[64];
  int best[64] = {};
  for (int i = 0; i < count; ++i) least[i] = std::fabs(x[i]);
  for (int code = 1; code < 16; ++code) {
    std::memset(nibbles, code * 17, count / 2);
    codec(type).decode(block, levels, count);
    for (int i = 0; i < count; ++i) {
      if (const float error = std::fabs(levels[i] - x[i]); error < least[i]) {
        least[i] = error, best[i] = code;
      }
    }
  }
  std::memset(nibbles, 0, count / 2);
  pack(nibbles, count, 4, group / 2, [&](int i) { return best[i]; });
}

void encode_q8(Type type, const float* x, uint8_t* block) {
  int8_t* quants = reinterpret_cast<int8_t*>(block + (type == Type::q8_0 ? 2 : 4));
  if (type == Type::q8_K) {
    store(block, routines().round_q8_K(x, quants));
    for (int g = 0; g < 16; ++g) {
      store<int16_t>(block + 260 + 2 * g,
                     std::accumulate(quants + 16 * g, quants + 16 * g + 16, 0));
    }
    return;
  }
  const Rounding rounded = routines().round_q8(x, quants);
  store(block, to_f16(rounded.scale));
  if (type == Type::q8_1) store(block + 2, to_f16(rounded.scale * rounded.sum));
}

}  // namespace

void encode(Type type, const float* values, uint8_t* block) {
  std::memset(block, 0, info(type).size);
  switch (type) {
    case Type::q1_0:
      return encode_signs(values, block);
    case Type::q4_0:
    case Type::q5_0:
      return encode_centred(values, type == Type::q4_0 ? 4 : 5, block);
    case Type::q4_1:
    case Type::q5_1:
      return encode_with_minimum(values, type == Type::q4_1 ? 4 : 5, block);
    case Type::q2_0:
    case Type::tq1_0:
    case Type::tq2_0:
      return encode_ternary(type, values, block);
    case Type::mxfp4:
    case Type::nvfp4:
      return encode_fp4(type, values, block);
    case Type::q8_0:
    case Type::q8_1:
    case Type::q8_K:
      return encode_q8(type, values, block);
    default:
      fail("ggnb cannot quantise to this type");
  }
}

}  // namespace ggnb
