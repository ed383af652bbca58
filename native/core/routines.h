// The inner loops. simd/ writes each once, and is compiled for several instruction sets.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/types.h"

namespace ggnb {

// Sums over finite f32 values.
struct Moments {
  float min, max;
  int64_t zeros;
  double sum, squares;  // Σx, and Σ(x - x[0])²
};

// The 8-bit rounding of one block.
struct Rounding {
  float scale;  // not yet rounded to f16
  int32_t sum;  // of the quants, as Q8_1 takes it
};

enum class Arithmetic { add, sub, mul, div };

// Some rows of a matmul's first operand. The rows of the second are its "columns".
struct Panel {
  Type type;
  bool integer;  // multiply quants by columns that are rounded to 8 bits, in place of floats
  const uint8_t* data;
  int64_t rows, depth, stride;
};

constexpr int kPanelRows = 24;     // the most that `multiply_tiles` takes at once
constexpr int kStripColumns = 64;  // the same for columns
constexpr int kChunkDepth = 256;   // how much of each row and column is multiplied at once
constexpr int kMaxTile = 32;       // the largest `tile_columns`

// The running softmax of up to `tile_columns` queries, each in a lane. The arrays have one lane for
// each of `tile_columns`.
struct Attention {
  int queries;
  int64_t key_size, value_size;
  float scale, softcap;
  bool guarded;    // keep a value that is not finite from the queries that cannot see it
  const float* q;  // [key_size][lane]
  float* mixed;    // [value_size][lane]: Σ exp(score - top) × value
  float top[kMaxTile], total[kMaxTile];
};

// The next cells for an `Attention`.
struct Cells {
  static constexpr int kMost = 48;
  int count;
  int column[kMost];  // each cell's place in `terms`
  const float *keys[kMost], *values[kMost];
  float terms[kMaxTile][kMost];  // what the mask adds, by query
};

// What can be done with the stored values of one type. Counts are of values, in whole blocks.
struct Codec {
  void (*decode)(const uint8_t* from, float* to, int64_t count);
  // The products of any number of rows with one column: f32 values, or else from `round_column`.
  void (*dot)(const Panel& panel, const void* column, uint8_t* out);
  // Splits blocks into quants, as the target's Words, and a scale and minimum for each group.
  void (*unpack)(const uint8_t* from, int64_t count, void* quants, float* scales, float* minima);
  int group;
  bool minima;
  int lowest;  // no quant is below it
};

// Outputs may be the same as inputs, but may not overlap them otherwise.
struct Routines {
  const char* name;
  const Codec* codecs;
  int tile_columns;

  void (*encode_f16)(const float* from, uint8_t* to, int64_t count);
  Moments (*moments)(const float* x, int64_t count);
  void (*arithmetic)(Arithmetic op, const float* a, const float* b, float* y, int64_t count);
  // y = (x - centre) × factor + bias
  void (*affine)(const float* x, float centre, float factor, float bias, float* y, int64_t count);
  double (*total)(const float* x, int64_t count);
  double (*squares)(const float* x, float centre, int64_t count);       // Σ(x - centre)²
  void (*swish)(const float* x, float slope, float* y, int64_t count);  // x × sigmoid(slope × x)
  // In place. The sink is one more logit, which has no place in the result.
  void (*soft_max)(float* x, int64_t count, float sink);
  void (*sinusoids)(const double* angles, int64_t count, double* cosines, double* sines);
  // x = x × cosine + partner × sine, in place, with factors for each element. The partners are
  // adjacent, or else `pairs` apart.
  void (*rotate)(float* x, int64_t pairs, bool adjacent, const float* cosines, const float* sines);

  // Between `count` arrays and a tile, [size][tile_columns], which is aligned to 64 bytes. Spare
  // lanes of a vector in use repeat an array. On the way back, each lane is multiplied by its
  // factor.
  void (*to_lanes)(const float* const* arrays, int count, int64_t size, float* tile);
  void (*from_lanes)(const float* tile, const float* factors, int count, int64_t size,
                     float* const* arrays);

  // As ggml does on x86: 32 values for Q8_0 and Q8_1, or 256 for Q8_K.
  Rounding (*round_q8)(const float* x, int8_t* quants);
  float (*round_q8_K)(const float* x, int8_t* quants);
  // Rounds a column for weights of this type. `to` has room for `depth` floats.
  void (*round_column)(Type weights, const float* x, int64_t depth, void* to);
  // A tile is `tile_columns` columns, stored as one chunk for each kChunkDepth values.
  int64_t (*chunk_bytes)(bool integer);
  void (*pack_chunk)(const Panel& panel, const float* const* columns, int count, int depth,
                     void* chunk);
  void (*multiply_tiles)(const Panel& panel, const void* tiles, int columns, uint8_t* const* out);

  void (*attend)(Attention& attention, const Cells& cells);
};

// Those of the best target that this processor can run, unless `use_target` chose another.
const Routines& routines();

inline const Codec& codec(Type type) { return routines().codecs[static_cast<int>(type)]; }

// For tests: the targets that this processor can run, best last, and a way to choose among them.
std::vector<std::string> targets();
void use_target(const std::string& name);

}  // namespace ggnb
