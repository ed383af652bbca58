// The loops that are compiled for each element type.
#include "quants/fp4.h"
#include "quants/iq.h"
#include "quants/k.h"
#include "quants/legacy.h"
#include "quants/ternary.h"
#include "simd/block_dot.h"
#include "simd/streams.h"

namespace ggnb::GGNB_TARGET {
namespace {

template <Type type>
GGNB_INLINE float value_at(const uint8_t* p) {
  if constexpr (type == Type::f32) return load<float>(p);
  if constexpr (type == Type::f16) return narrow::half_at(p);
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
    if constexpr (type == Type::f32 || type == Type::f16 || type == Type::bf16) {
      for_streams(panel, out, [&](const Streams& rows, float* totals) {
        for (int s = 0; s < kStreams; ++s) totals[s] = 0;
        for (int64_t first = 0; first < panel.depth; first += kRun) {
          add_run(rows, x, first, panel.depth - first < kRun ? panel.depth : first + kRun, totals);
        }
      });
    } else {
      dot_decoded(panel, x, out);
    }
  }

  // A long row is summed in runs, so that no sum has many terms.
  static constexpr int64_t kRun = kLanes * kChunkDepth;

  static GGNB_INLINE void add_run(const Streams& rows, const float* x, int64_t i, int64_t end,
                                  float* totals) {
    Floats sums[kStreams][2] = {};
    const auto add = [&](int chain, int64_t at) GGNB_INLINED {
      GGNB_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        sums[s][chain] =
            fma(values_at<type>(rows[s] + at * kSize), load<Floats>(x + at), sums[s][chain]);
      }
    };
    for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
      GGNB_UNROLL
      for (const uint8_t* row : rows) fetch_ahead<2 * kLanes * kSize>(row + i * kSize);
      add(0, i), add(1, i + kLanes);
    }
    if (i + kLanes <= end) add(0, i), i += kLanes;
    GGNB_UNROLL
    for (int s = 0; s < kStreams; ++s) totals[s] += sum(sums[s][0] + sums[s][1]);
    for (; i < end; ++i) {
      for (int s = 0; s < kStreams; ++s) totals[s] += value_at<type>(rows[s] + i * kSize) * x[i];
    }
  }

  static constexpr Codec kCodec = {decode, dot, nullptr, 0, false, 0};
};

template <Type type>
struct Blocks {
  using F = narrow::Format<type>;
  static constexpr int kBlock = info(type).block, kSize = info(type).size;
  static constexpr int kGroups = kBlock / F::kGroup;

  static void decode(const uint8_t* block, float* to, int64_t count) {
    for (; count > 0; count -= kBlock, block += kSize, to += kBlock) {
      float scale[kGroups], minimum[kGroups];
      int8_t quants[kBlock];
      F::scales(block, scale, minimum);
      for (int at = 0; at < kBlock; at += narrow::kBytes) store(quants + at, F::quants(block, at));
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
    auto* words = static_cast<narrow::Word*>(quants);
    for (int64_t i = 0; i < count / kBlock; ++i, block += kSize, words += kBlock) {
      F::scales(block, scales + i * kGroups, minima + i * kGroups);
      GGNB_UNROLL
      for (int at = 0; at < kBlock; at += narrow::kBytes) {
        narrow::store_words(words + at, F::quants(block, at) + kWordBias);
      }
    }
  }

  static void dot(const Panel& panel, const void* column, uint8_t* out) {
    if (!panel.integer) return dot_decoded(panel, static_cast<const float*>(column), out);
    narrow::BlockDot<type>::run(panel, column, out);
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
