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

// Far enough ahead to cross into the next page, where the processor's own prefetcher stops.
constexpr int kAhead = 2048;

// Decodes the rows a chunk at a time, for the types that have no quicker way to meet f32 values.
void dot_decoded(const Panel& panel, const float* x, uint8_t* out) {
  const auto decode = kCodecs[static_cast<int>(panel.type)].decode;
  const auto dot = kCodecs[static_cast<int>(Type::f32)].dot;
  for (int64_t row = 0; row < panel.rows; ++row) {
    double total = 0;
    for (int64_t first = 0; first < panel.depth; first += 1024) {
      const int64_t count = panel.depth - first < 1024 ? panel.depth - first : 1024;
      alignas(64) float values[1024];
      uint8_t part[4];
      decode(panel.data + row * panel.stride + bytes_of(panel.type, first), values, count);
      dot({Type::f32, false, reinterpret_cast<uint8_t*>(values), 1, count, 0}, x + first, part);
      total += load<float>(part);
    }
    store<float>(out + 4 * row, total);
  }
}

template <Type type>
struct Plain {
  static constexpr int kSize = info(type).size;

  static void decode(const uint8_t* from, float* to, int64_t count) {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) store(to + i, values_at<type>(from + i * kSize));
    for (; i < count; ++i) to[i] = value_at<type>(from + i * kSize);
  }

  static void dot(const Panel& panel, const void* column, uint8_t* out) {
    const float* x = static_cast<const float*>(column);
    if constexpr (type != Type::f32 && type != Type::f16 && type != Type::bf16) {
      return dot_decoded(panel, x, out);
    }
    const int64_t depth = panel.depth;
    for (int64_t row = 0; row < panel.rows; ++row) {
      const uint8_t* weights = panel.data + row * panel.stride;
      Floats sums[4] = {};
      const auto add = [&](Floats& sum, int64_t at) {
        sum = fma(values_at<type>(weights + at * kSize), load<Floats>(x + at), sum);
      };
      int64_t i = 0;
      for (; i + 4 * kLanes <= depth; i += 4 * kLanes) {
        for (int line = 0; line < 4 * kLanes * kSize; line += 64)
          prefetch(weights, i * kSize + line + kAhead);
        GGNB_UNROLL
        for (int j = 0; j < 4; ++j) add(sums[j], i + j * kLanes);
      }
      for (; i + kLanes <= depth; i += kLanes) add(sums[0], i);
      float total = sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
      for (; i < depth; ++i) total += value_at<type>(weights + i * kSize) * x[i];
      store(out + 4 * row, total);
    }
  }

  static constexpr Codec kCodec = {decode, dot, nullptr, 0, false, 0};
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

  static void unpack(const uint8_t* block, int64_t count, void* quants, float* scales,
                     float* minima) {
    Word* words = static_cast<Word*>(quants);
    for (int64_t i = 0; i < count / kBlock; ++i, block += kSize, words += kBlock) {
      F::scales(block, scales + i * kGroups, minima + i * kGroups);
      GGNB_UNROLL
      for (int at = 0; at < kBlock; at += kBytes) store_words(words + at, F::quants(block, at));
    }
  }

  static void dot(const Panel& panel, const void* column, uint8_t* out) {
    if (!panel.integer) return dot_decoded(panel, static_cast<const float*>(column), out);
    const RoundedColumn x(column, panel.depth);
    const int64_t blocks = panel.depth / kBlock;
    for (int64_t row = 0; row < panel.rows; ++row) {
      const uint8_t* block = panel.data + row * panel.stride;
      Floats even = {}, odd = {};  // two chains of additions, which take turns
      float offset = 0;
      for (int64_t i = 0; i < blocks; ++i, block += kSize) {
        for (int line = 0; line < kSize; line += 64) prefetch(block, line + kAhead);
        float scale[kGroups], minimum[kGroups];
        F::scales(block, scale, minimum);
        GGNB_UNROLL
        for (int at = 0; at < kBlock; at += kBytes) {
          const Ints products = multiply(F::quants(block, at), x, i * kBlock + at);
          const Floats factor =
              lane_scales(scale + at / F::kGroup) * x.scales[i * (kBlock / 32) + at / 32];
          const Floats next = fma(to_floats(products), factor, even);
          even = odd, odd = next;
        }
        if constexpr (F::kMinima && kGroups == 1) offset += *minimum * x.sums[i];
        for (int g = 0; F::kMinima && g + kLanes <= kGroups; g += kLanes) {
          even = fma(load<Floats>(minimum + g), load<Floats>(x.sums + i * kGroups + g), even);
        }
      }
      store(out + 4 * row, sum(even + odd) + offset);
    }
  }

  // Σ q × x = Σ (q - lowest) × x + lowest × Σ x, and the last term is the same for every row.
  static GGNB_INLINE Ints multiply(Bytes quants, const RoundedColumn& x, int64_t at) {
    const Bytes column = load<Bytes>(x.quants + at);
    if constexpr (F::kLowest == -128) return dot_bytes(quants, column);
    const Ints products = dot_small(quants + uint8_t{-F::kLowest}, column);
    return F::kLowest ? products + load<Ints>(x.corrections + at / 4) : products;
  }

  // The scale for each lane of a `dot_bytes`, which may span two groups.
  static GGNB_INLINE Floats lane_scales(const float* scale) {
    if constexpr (kBytes <= F::kGroup) return splat(*scale);
    Ints lane;
    GGNB_UNROLL
    for (int i = 0; i < kLanes; ++i) lane[i] = i;
    return lane < kLanes / 2 ? splat(scale[0]) : splat(scale[1]);
  }

  static constexpr Codec kCodec = {decode, dot, unpack, F::kGroup, F::kMinima, F::kLowest};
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
