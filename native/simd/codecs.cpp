// The loops that are compiled for each element type.
#include "quants/fp4.h"
#include "quants/iq.h"
#include "quants/k.h"
#include "quants/legacy.h"
#include "quants/ternary.h"
#include "simd/target.h"

namespace ggnb::GGNB_TARGET {
namespace {

template <Type type>
GGNB_INLINE float value_at(const uint8_t* p) {
  if constexpr (type == Type::f32) return load<float>(p);
  if constexpr (type == Type::f16) return half_at(p);
  if constexpr (type == Type::bf16) return from_bf16(load<uint16_t>(p));
  if constexpr (type == Type::f64) return static_cast<float>(load<double>(p));
  if constexpr (type == Type::f8_e4m3) return from_e4m3(*p);
  if constexpr (type == Type::i8) return load<int8_t>(p);
  if constexpr (type == Type::i16) return load<int16_t>(p);
  if constexpr (type == Type::i32) return static_cast<float>(load<int32_t>(p));
  if constexpr (type == Type::i64) return static_cast<float>(load<int64_t>(p));
}

template <Type type>
GGNB_INLINE Floats values_at(const uint8_t* p) {
  if constexpr (type == Type::f32) return load<Floats>(p);
  if constexpr (type == Type::f16) return widen_f16(p);
  if constexpr (type == Type::bf16) return widen_bf16(p);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = value_at<type>(p + i * info(type).size);
  return load<Floats>(lanes);
}

template <Type type>
struct Plain {
  static constexpr int kSize = info(type).size;

  static void decode(const uint8_t* from, float* to, int64_t count) {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) store(to + i, values_at<type>(from + i * kSize));
    for (; i < count; ++i) to[i] = value_at<type>(from + i * kSize);
  }

  static constexpr Codec kCodec = {decode};
};

template <Type type>
struct Blocks {
  using F = Format<type>;
  static constexpr int kBlock = info(type).block, kSize = info(type).size;
  static constexpr int kGroups = kBlock / F::kGroup;

  static void decode(const uint8_t* block, float* to, int64_t count) {
    for (; count > 0; count -= kBlock, block += kSize, to += kBlock) {
      float scale[kGroups], minimum[kGroups];
      int8_t quants[kBlock];
      F::scales(block, scale, minimum);
      for (int at = 0; at < kBlock; at += kBytes) store(quants + at, F::quants(block, at));
      for (int g = 0; g < kGroups; ++g) {
        GGNB_UNROLL
        for (int i = 0; i < F::kGroup; i += kLanes) {
          Floats values = widen_i8(quants + g * F::kGroup + i) * scale[g];
          if constexpr (F::kMinima) values += minimum[g];
          store(to + g * F::kGroup + i, values);
        }
      }
    }
  }

  static constexpr Codec kCodec = {decode};
};

}  // namespace

#define GGNB_PLAIN(name, ...) Plain<Type::name>::kCodec,
#define GGNB_BLOCKS(name, ...) Blocks<Type::name>::kCodec,
constexpr Codec kCodecs[kTypeCount] = {GGNB_PLAIN_TYPES(GGNB_PLAIN) GGNB_BLOCK_TYPES(GGNB_BLOCKS)};

void encode_f16(const float* from, uint8_t* to, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) narrow_f16(to + 2 * i, load<Floats>(from + i));
  for (; i < count; ++i) store(to + 2 * i, to_f16(from[i]));
}

}  // namespace ggnb::GGNB_TARGET
