// The blocked matmul. Each column has a lane, so a weight is used as it lies in its row, spread
// over a vector, and no sum crosses lanes. Only the columns are transposed, once for all the rows.
#include "simd/lanes.h"

namespace ggnb::GGNB_TARGET {
namespace {

using narrow::Word;

constexpr int kWordsInLane = 4 / sizeof(Word);
constexpr int kMostGroups = kChunkDepth / 16;

struct FloatChunk {
  Floats values[kChunkDepth][kVectors];
};

struct IntegerChunk {
  Floats words[kChunkDepth / kWordsInLane][kVectors];  // the bits of Words
  Floats scales[kChunkDepth / 32][kVectors];
  Floats sums[kMostGroups][kVectors];
  Ints starts[kMostGroups][kVectors];  // of each group's sum, which cancel kWordBias
};

using Sums = Floats[kStripColumns / kLanes];  // of one row with every column

// Fetches the next panel while this one is multiplied, a little at each step: a burst would fill
// the core's queue of loads, and stall the arithmetic behind it.
class Lookahead {
 public:
  static constexpr int kDepth = 32;  // how much of their rows and columns meet between two steps

  Lookahead(const Panel& panel, int64_t steps)
      : panel_(panel.data),
        at_(panel.rows * panel.stride),
        due_(at_),
        step_(ceil_div(panel.rows * bytes_of(panel.type, panel.depth), steps)) {}

  GGNB_INLINE void step() {
    for (due_ += step_; at_ < due_; at_ += 64) prefetch<2>(panel_, at_);
  }

 private:
  const uint8_t* panel_;
  int64_t at_, due_, step_;
};

// The chunks that neighbouring tiles have for one part of the depth.
template <class Chunk>
struct Columns {
  const Chunk* first;
  int64_t stride;  // from a tile's chunk to the next tile's
  int depth;

  const Chunk& chunk(int vector) const { return first[vector / kVectors * stride]; }
};

// One chunk of a few rows as f32. Their sums with kWidth vectors of columns fill the registers.
struct FloatRows {
  using Chunk = FloatChunk;
  static constexpr int kStep = 6, kWidth = kBytes == 64 ? 4 : 2;
  float values[kStep][kChunkDepth];

  void fill(int row, const Codec& format, const uint8_t* from, int depth) {
    format.decode(from, values[row], depth);
  }

  template <int vectors>
  GGNB_INLINE void multiply(const Columns<Chunk>& x, Sums* sums, int64_t first,
                            Lookahead& next) const {
    Floats sum[kStep][vectors] = {};
    for (int64_t k = 0; k < x.depth;) {
      next.step();
      for (const int64_t end = x.depth - k < next.kDepth ? x.depth : k + next.kDepth; k < end;
           ++k) {
        GGNB_UNROLL
        for (int r = 0; r < kStep; ++r) {
          const Floats weight = splat(values[r][k]);
          GGNB_UNROLL
          for (int v = 0; v < vectors; ++v) {
            sum[r][v] = fma(weight, x.chunk(v).values[k][v % kVectors], sum[r][v]);
          }
        }
      }
    }
    GGNB_UNROLL
    for (int r = 0; r < kStep; ++r) {
      GGNB_UNROLL
      for (int v = 0; v < vectors; ++v) sums[r][first + v] += sum[r][v];
    }
  }
};

// The same as quants. Each group is summed exactly, and then scaled.
template <int group, bool has_minima>
struct IntegerRows {
  using Chunk = IntegerChunk;
  static constexpr int kStep = narrow::kUnsigned ? 6 : 4;  // without VNNI, products need registers
  static constexpr int kWidth = kVectors;
  Word quants[kStep][kChunkDepth];
  float scales[kStep][kMostGroups], minima[kStep][kMostGroups];

  void fill(int row, const Codec& format, const uint8_t* from, int depth) {
    format.unpack(from, depth, quants[row], scales[row], minima[row]);
  }

  template <int vectors>
  GGNB_INLINE void multiply(const Columns<Chunk>& x, Sums* sums, int64_t first,
                            Lookahead& next) const {
    const Chunk& chunk = *x.first;
    for (int64_t g = 0; g < x.depth / group; ++g) {
      if (g * group % next.kDepth == 0) next.step();
      const auto* words = &chunk.words[g * (group / kWordsInLane)];
      Ints sum[kStep][vectors];
      GGNB_UNROLL
      for (int r = 0; r < kStep; ++r) {
        GGNB_UNROLL
        for (int v = 0; v < vectors; ++v) sum[r][v] = kWordBias ? chunk.starts[g][v] : Ints{};
      }
      GGNB_UNROLL
      for (int k = 0; k < group / kWordsInLane; ++k) {
        GGNB_UNROLL
        for (int r = 0; r < kStep; ++r) {
          const Ints weight = Ints{} + load<int32_t>(&quants[r][g * group + k * kWordsInLane]);
          GGNB_UNROLL
          for (int v = 0; v < vectors; ++v) {
            sum[r][v] = dot_words(sum[r][v], weight, Ints(words[k][v]));
          }
        }
      }
      GGNB_UNROLL
      for (int r = 0; r < kStep; ++r) {
        GGNB_UNROLL
        for (int v = 0; v < vectors; ++v) {
          const Floats scale = chunk.scales[g * group / 32][v] * scales[r][g];
          Floats total = fma(to_floats(sum[r][v]), scale, sums[r][first + v]);
          if (has_minima) total = fma(splat(minima[r][g]), chunk.sums[g][v], total);
          sums[r][first + v] = total;
        }
      }
    }
  }
};

// `rows.multiply`, with the fewest vectors that hold `columns`.
template <int vectors, class Rows, class... Arguments>
GGNB_INLINE void multiply_fewest(const Rows& rows, int columns, Arguments&&... arguments) {
  if constexpr (vectors > 1) {
    if (columns <= (vectors - 1) * kLanes)
      return multiply_fewest<vectors - 1>(rows, columns, arguments...);
  }
  rows.template multiply<vectors>(arguments...);
}

template <class Rows>
void multiply(const Panel& panel, const void* tiles, int columns, uint8_t* const* out) {
  using Chunk = typename Rows::Chunk;
  constexpr int kAtOnce = Rows::kWidth * kLanes;
  const Codec& format = kCodecs[static_cast<int>(panel.type)];
  const int64_t chunks = ceil_div(panel.depth, kChunkDepth);
  const int64_t chunk_size = bytes_of(panel.type, kChunkDepth);
  const int rows = panel.rows, padded = round_up(rows, Rows::kStep);
  Lookahead next(panel, padded / Rows::kStep * ceil_div(columns, kAtOnce) *
                            ceil_div(panel.depth, Lookahead::kDepth));
  alignas(64) Rows unpacked;
  Sums sums[kPanelRows];
  for (int row = 0; row < padded; ++row) {
    for (int v = 0; v * kLanes < columns; ++v) sums[row][v] = Floats{};
  }
  for (int64_t c = 0; c < chunks; ++c) {
    const int depth = c + 1 < chunks ? kChunkDepth : panel.depth - c * kChunkDepth;
    const uint8_t* data = panel.data + c * chunk_size;
    for (int row = 0; row < padded; row += Rows::kStep) {
      for (int r = 0; r < Rows::kStep; ++r) {
        unpacked.fill(r, format, data + (row + r < rows ? row + r : 0) * panel.stride, depth);
      }
      // The results' places are far apart, where no hardware looks ahead.
      for (int i = row / Rows::kStep; c == 0 && i < columns; i += padded / Rows::kStep) {
        prefetch<2>(out[i], 32), prefetch<2>(out[i], 4 * rows - 1);
      }
      for (int first = 0; first < columns; first += kAtOnce) {
        const Chunk* chunk = static_cast<const Chunk*>(tiles) + first / kTile * chunks + c;
        const Columns<Chunk> x{chunk, chunks, depth};
        multiply_fewest<Rows::kWidth>(unpacked, columns - first, x, sums + row, first / kLanes,
                                      next);
      }
    }
  }
  for (int first = 0; first < columns; first += kLanes) {
    const int lanes = columns - first < kLanes ? columns - first : kLanes;
    deinterleave(out + first, lanes, rows, [&](int64_t row) { return sums[row][first / kLanes]; });
  }
}

void pack_integers(Type type, const float* const* columns, int count, int depth,
                   IntegerChunk& chunk, int vector) {
  const Codec& format = kCodecs[static_cast<int>(type)];
  alignas(64) float rounded[kLanes][kChunkDepth];
  alignas(64) Word words[kLanes][kChunkDepth];
  const void *quants[kLanes], *scales[kLanes], *sums[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    const int own = lane < count ? lane : 0;
    const RoundedColumn column(rounded[own], depth);
    quants[lane] = words[own], scales[lane] = column.scales, sums[lane] = column.sums;
    if (lane >= count) continue;
    narrow::round_blocks(type, columns[lane], depth, rounded[lane]);
    for (int i = 0; i < depth; i += narrow::kBytes) {
      narrow::store_words(words[lane] + i, load<narrow::Bytes>(column.quants + i));
    }
  }
  interleave(quants, depth / kWordsInLane, chunk.words, vector);
  interleave(scales, depth / 32, chunk.scales, vector);
  if (format.minima) interleave(sums, depth / format.group, chunk.sums, vector);
  const int steps = format.group / kWordsInLane;
  for (int g = 0; kWordBias && g < depth / format.group; ++g) {
    Ints excess = {};
    for (int k = g * steps; k < (g + 1) * steps; ++k) {
      excess = dot_words(excess, Ints(Bytes{} + kWordBias), Ints(chunk.words[k][vector]));
    }
    chunk.starts[g][vector] = -excess;
  }
}

}  // namespace

int64_t chunk_bytes(bool integer) { return integer ? sizeof(IntegerChunk) : sizeof(FloatChunk); }

// Spare lanes repeat a column; their sums are never stored.
void pack_chunk(const Panel& panel, const float* const* columns, int count, int depth,
                void* chunk) {
  if (!panel.integer) return to_lanes(columns, count, depth, static_cast<float*>(chunk));
  for (int vector = 0; count > 0; ++vector, count -= kLanes, columns += kLanes) {
    pack_integers(panel.type, columns, count, depth, *static_cast<IntegerChunk*>(chunk), vector);
  }
}

void multiply_tiles(const Panel& panel, const void* tiles, int columns, uint8_t* const* out) {
  const Codec& format = kCodecs[static_cast<int>(panel.type)];
  auto* run = multiply<FloatRows>;
  if (panel.integer && format.group == 16) {
    run = format.minima ? multiply<IntegerRows<16, true>> : multiply<IntegerRows<16, false>>;
  } else if (panel.integer) {
    run = format.minima ? multiply<IntegerRows<32, true>> : multiply<IntegerRows<32, false>>;
  }
  run(panel, tiles, columns, out);
}

}  // namespace ggnb::GGNB_TARGET
