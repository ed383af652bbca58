#include "stats.h"

#include <cmath>

namespace ggnb {
namespace {

float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

float from_bf16(uint16_t bits) { return from_bits(uint32_t{bits} << 16); }

float from_f16(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000u) << 16, rest = (bits & 0x7FFFu) << 13;
  if ((bits & 0x7C00) == 0x7C00) return from_bits(sign | rest | 0x7F800000);
  return from_bits(sign | rest) * 0x1p112f;  // corrects the exponent's bias, subnormals included
}

template <class Stored, class Decode>
Stats measure(Span bytes, Decode decode) {
  Stats stats = {bytes.size / sizeof(Stored), INFINITY, -INFINITY, 0, 0, 0, 0, 0, 0, 0};
  auto at = [&](uint64_t i) -> double {
    Stored stored;
    std::memcpy(&stored, bytes.data + i * sizeof stored, sizeof stored);
    return decode(stored);
  };
  for (uint64_t i = 0; i < stats.count; ++i) {
    const double x = at(i);
    if (std::isfinite(x)) {
      stats.min = std::min(stats.min, x);
      stats.max = std::max(stats.max, x);
      stats.sum += x;
      stats.zero += x == 0;
    } else {
      ++(std::isnan(x) ? stats.nan : x > 0 ? stats.pos_inf : stats.neg_inf);
    }
  }
  const uint64_t finite = stats.count - stats.nan - stats.pos_inf - stats.neg_inf;
  if (finite == 0) {
    stats.min = stats.max = stats.mean = stats.std = NAN;
    return stats;
  }
  stats.mean = stats.sum / finite;
  double squares = 0;
  for (uint64_t i = 0; i < stats.count; ++i) {
    if (const double x = at(i); std::isfinite(x)) squares += (x - stats.mean) * (x - stats.mean);
  }
  stats.std = std::sqrt(squares / finite);
  return stats;
}

}  // namespace

std::optional<Stats> stats_of(std::string_view type, Span bytes) {
  auto plain = [](auto x) { return x; };
  if (type == "f32") return measure<float>(bytes, plain);
  if (type == "f64") return measure<double>(bytes, plain);
  if (type == "f16") return measure<uint16_t>(bytes, [](uint16_t x) { return from_f16(x); });
  if (type == "bf16") return measure<uint16_t>(bytes, [](uint16_t x) { return from_bf16(x); });
  if (type == "i8") return measure<int8_t>(bytes, plain);
  if (type == "i16") return measure<int16_t>(bytes, plain);
  if (type == "i32") return measure<int32_t>(bytes, plain);
  if (type == "i64") return measure<int64_t>(bytes, plain);
  return {};
}

}  // namespace ggnb
