// The blocked matmul. Each column has a lane, so a weight is used as it lies in its row, spread
// over a vector, and no sum crosses lanes. Only the columns are transposed, once for all the rows.
#include "simd/target.h"

namespace ggnb::GGNB_TARGET {
namespace {

using narrow::Word;

constexpr int kWordsInLane = 4 / sizeof(Word);
constexpr int kVectors = kTile / kLanes;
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

// to[i][vector] gets the i-th four bytes of each of kLanes arrays.
void interleave(const void* const* from, int count, Floats (*to)[kVectors], int vector) {
  const auto at = [&](int lane, int i) { return static_cast<const char*>(from[lane]) + 4 * i; };
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Floats square[kLanes];
    GGNB_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) square[lane] = load<Floats>(at(lane, i));
    transpose(square);
    GGNB_UNROLL
    for (int j = 0; j < kLanes; ++j) to[i + j][vector] = square[j];
  }
  for (; i < count; ++i) {
    for (int lane = 0; lane < kLanes; ++lane) to[i][vector][lane] = load<float>(at(lane, i));
  }
}

// One chunk of a panel as f32.
struct FloatRows {
  using Chunk = FloatChunk;
  static constexpr int kStep = kBytes == 64 ? 12 : 6;  // rows whose sums fit in registers
  float values[kPanelRows][kChunkDepth];

  void fill(int row, const Codec& format, const uint8_t* from, int depth) {
    format.decode(from, values[row], depth);
  }

  template <int vectors>
  void multiply(int row, const Chunk& chunk, int depth, Sums* sums, int first) const {
    Floats sum[kStep][vectors] = {};
    const float* weights = values[row];
    for (int k = 0; k < depth; ++k) {
      GGNB_UNROLL
      for (int r = 0; r < kStep; ++r) {
        const Floats weight = splat(weights[r * kChunkDepth + k]);
        GGNB_UNROLL
        for (int v = 0; v < vectors; ++v) sum[r][v] = fma(weight, chunk.values[k][v], sum[r][v]);
      }
    }
    GGNB_UNROLL
    for (int r = 0; r < kStep; ++r) {
      GGNB_UNROLL
      for (int v = 0; v < vectors; ++v) sums[row + r][first + v] += sum[r][v];
    }
  }
};

// One chunk of a panel as quants. Each group is summed exactly, and then scaled.
template <int group, bool has_minima>
struct IntegerRows {
  using Chunk = IntegerChunk;
  static constexpr int kStep =
      narrow::kUnsigned ? 6 : 4;  // without VNNI, products need registers too
  Word quants[kPanelRows][kChunkDepth];
  float scales[kPanelRows][kMostGroups], minima[kPanelRows][kMostGroups];

  void fill(int row, const Codec& format, const uint8_t* from, int depth) {
    format.unpack(from, depth, quants[row], scales[row], minima[row]);
  }

  template <int vectors>
  void multiply(int row, const Chunk& chunk, int depth, Sums* sums, int first) const {
    for (int g = 0; g < depth / group; ++g) {
      const Word* weights = &quants[row][g * group];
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
          const Ints weight = Ints{} + load<int32_t>(weights + r * kChunkDepth + k * kWordsInLane);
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
          const Floats scale = chunk.scales[g * group / 32][v] * scales[row + r][g];
          Floats total = fma(to_floats(sum[r][v]), scale, sums[row + r][first + v]);
          if (has_minima) total = fma(splat(minima[row + r][g]), chunk.sums[g][v], total);
          sums[row + r][first + v] = total;
        }
      }
    }
  }
};

void store_sums(const Sums* sums, int rows, int columns, uint8_t* const* out) {
  for (int first = 0; first < columns; first += kLanes) {
    const int lanes = columns - first < kLanes ? columns - first : kLanes;
    int row = 0;
    for (; row < rows && rows >= kLanes; row += kLanes) {
      if (row > rows - kLanes) row = rows - kLanes;  // the last square may overlap the one before
      Floats square[kLanes];
      GGNB_UNROLL
      for (int r = 0; r < kLanes; ++r) square[r] = sums[row + r][first / kLanes];
      transpose(square);
      for (int lane = 0; lane < lanes; ++lane) store(out[first + lane] + 4 * row, square[lane]);
    }
    for (; row < rows; ++row) {
      const Floats values = sums[row][first / kLanes];
      for (int lane = 0; lane < lanes; ++lane) store(out[first + lane] + 4 * row, values[lane]);
    }
  }
}

template <class Rows>
void multiply(const Panel& panel, const void* tiles, int columns, uint8_t* const* out) {
  const Codec& format = kCodecs[static_cast<int>(panel.type)];
  const int64_t chunks = ceil_div(panel.depth, kChunkDepth);
  const int64_t chunk_size = bytes_of(panel.type, kChunkDepth);
  const int rows = panel.rows, padded = round_up(rows, Rows::kStep);
  int64_t fetched = 0;  // of the next panel, which arrives in order while this one is multiplied
  alignas(64) Rows unpacked;
  Sums sums[kPanelRows];
  for (int row = 0; row < padded; ++row) {
    for (int v = 0; v * kLanes < columns; ++v) sums[row][v] = Floats{};
  }
  for (int64_t c = 0; c < chunks; ++c) {
    const int depth = c + 1 < chunks ? kChunkDepth : panel.depth - c * kChunkDepth;
    for (int row = 0; row < padded; ++row) {
      const uint8_t* from = panel.data + (row < rows ? row : 0) * panel.stride + c * chunk_size;
      unpacked.fill(row, format, from, depth);
    }
    const int64_t step_size = bytes_of(panel.type, depth) * Rows::kStep;
    for (int first = 0; first < columns; first += kTile) {
      const auto& chunk =
          static_cast<const typename Rows::Chunk*>(tiles)[first / kTile * chunks + c];
      for (int row = 0; row < padded; row += Rows::kStep) {
        for (int64_t end = (fetched + step_size) * (first == 0); fetched < end; fetched += 64) {
          prefetch(panel.data, rows * panel.stride + fetched);
        }
        if (columns - first > kLanes) {
          unpacked.template multiply<2>(row, chunk, depth, sums, first / kLanes);
        } else {
          unpacked.template multiply<1>(row, chunk, depth, sums, first / kLanes);
        }
      }
    }
  }
  store_sums(sums, rows, columns, out);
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
  for (int vector = 0; count > 0; ++vector, count -= kLanes, columns += kLanes) {
    if (panel.integer) {
      pack_integers(panel.type, columns, count, depth, *static_cast<IntegerChunk*>(chunk), vector);
    } else {
      const void* lanes[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = columns[lane < count ? lane : 0];
      interleave(lanes, depth, static_cast<FloatChunk*>(chunk)->values, vector);
    }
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
