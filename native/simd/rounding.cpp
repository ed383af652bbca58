// Rounds activations to 8 bits. Every target gives what ggml gives on x86, even for a NaN.
#include "simd/target.h"

namespace ggnb::GGNB_TARGET::narrow {
namespace {

// To the nearest integer, and halves to even, for |x| < 2^22. Others become INT32_MIN.
GGNB_INLINE Ints nearest(Floats x) {
  const Floats rounder = splat(0x1.8p23f);
  return abs(x) < 0x1p22f ? Ints(Uints(x + rounder) - Uints(rounder)) : Ints{} + INT32_MIN;
}

// Stores 32 quants, saturated, and gives their sum before that, modulo 2^32.
GGNB_INLINE int32_t store_quants(const float* x, float factor, int8_t* quants) {
  Uints sums = {};
  GGNB_UNROLL
  for (int at = 0; at < 32; at += kBytes) {
    Ints whole[4];
    GGNB_UNROLL
    for (int i = 0; i < 4; ++i) {
      whole[i] = nearest(load<Floats>(x + at + i * kLanes) * factor);
      sums += Uints(whole[i]);
    }
    store(quants + at, narrow_i8(whole));
  }
  uint32_t sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += sums[i];
  return static_cast<int32_t>(sum);
}

}  // namespace

// The order of the comparisons decides which NaNs reach the scale: only one in the last place.
Rounding round_q8(const float* x, int8_t* quants) {
  float lanes[8];
  GGNB_UNROLL
  for (int at = 0; at < 8; at += kLanes) {
    Floats top = abs(load<Floats>(x + at));
    GGNB_UNROLL
    for (int i = 8; i < 32; i += 8) top = max(top, abs(load<Floats>(x + at + i)));
    store(lanes + at, top);
  }
  const auto larger = [](float a, float b) { return a > b ? a : b; };
  const auto pair = [&](int i) { return larger(lanes[i + 4], lanes[i]); };
  const float top = larger(larger(pair(0), pair(2)), larger(pair(1), pair(3)));
  return {top / 127, store_quants(x, top != 0 ? 127 / top : 0, quants)};
}

// The first value of the largest magnitude becomes -127, and a NaN 0.
float round_q8_K(const float* x, int8_t* quants) {
  Floats high = {}, low = {};
  for (int i = 0; i < 256; i += kLanes) {
    high = max(load<Floats>(x + i), high), low = max(-load<Floats>(x + i), low);
  }
  const float positive = largest(high), negative = largest(low);
  float top = positive > negative ? positive : -negative;
  if (positive == negative && top != 0) {
    int first = 0;
    while (__builtin_fabsf(x[first]) != positive) ++first;
    top = x[first];
  }
  const float factor = top != 0 ? -127 / top : 0;
  for (int at = 0; at < 256; at += 32) store_quants(x + at, factor, quants + at);
  for (int at = 0; at < 256; at += kBytes) {
    const Bytes stored = load<Bytes>(quants + at);
    store(quants + at, stored & Bytes(stored != 128));
  }
  return top != 0 ? 1 / factor : 0;
}

void round_blocks(Type weights, const float* x, int64_t depth, void* to) {
  const RoundedColumn column(to, depth);
  const Codec& format = kCodecs[static_cast<int>(weights)];
  if (info(weights).dot == Type::q8_K) {
    for (int64_t at = 0; at < depth; at += 256) {
      const float scale = round_q8_K(x + at, column.quants + at);
      for (int run = 0; run < 8; ++run) column.scales[at / 32 + run] = scale;
      for (int first = 0; format.minima && first < 256; first += format.group) {
        int sum = 0;
        for (int i = 0; i < format.group; ++i) sum += column.quants[at + first + i];
        column.sums[(at + first) / format.group] = scale * sum;
      }
    }
    return;
  }
  const auto through_f16 = [](float value) {
    uint16_t halves[kLanes];
    narrow_f16(halves, splat(value));
    return half_at(halves);
  };
  for (int64_t run = 0; run < depth / 32; ++run) {
    const Rounding block = round_q8(x + 32 * run, column.quants + 32 * run);
    column.scales[run] = through_f16(block.scale);
    if (format.minima) column.sums[run] = through_f16(block.scale * block.sum);
  }
}

void round_column(Type weights, const float* x, int64_t depth, void* to) {
  round_blocks(weights, x, depth, to);
  const RoundedColumn column(to, depth);
  const int lowest = kCodecs[static_cast<int>(weights)].lowest;
  for (int64_t at = 0; at < depth; at += kBytes) {
    const Ints sums = dot_small(Ints{}, Bytes{} + 1, load<Bytes>(column.quants + at));
    store(column.corrections + at / 4, sums * lowest);
  }
}

}  // namespace ggnb::GGNB_TARGET::narrow
