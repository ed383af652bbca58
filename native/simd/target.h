// What the files of this folder define for `Routines`, which describes each, and what they share.
#pragma once

#include "core/routines.h"
#include "simd/simd.h"

namespace ggnb::GGNB_TARGET {

extern const Routines kRoutines;
extern const Codec kCodecs[kTypeCount];

constexpr int kTile = 2 * kLanes;
static_assert(kTile <= kMaxTile);

// What `unpack` adds to each quant, so that `dot_words` can take it as its first operand.
constexpr uint8_t kWordBias = narrow::kUnsigned ? 128 : 0;

void encode_f16(const float* from, uint8_t* to, int64_t count);
Moments moments(const float* x, int64_t count);
void arithmetic(Arithmetic op, const float* a, const float* b, float* y, int64_t count);
void affine(const float* x, float centre, float factor, float bias, float* y, int64_t count);
double total(const float* x, int64_t count);
double squares(const float* x, float centre, int64_t count);
void swish(const float* x, float slope, float* y, int64_t count);
void soft_max(float* x, int64_t count, float sink);
void sinusoids(const double* angles, int64_t count, double* cosines, double* sines);
void rotate(float* x, int64_t pairs, bool adjacent, const float* cosines, const float* sines);
void to_lanes(const float* const* arrays, int count, int64_t size, float* tile);
void from_lanes(const float* tile, const float* factors, int count, int64_t size,
                float* const* arrays);
int64_t chunk_bytes(bool integer);
void pack_chunk(const Panel& panel, const float* const* columns, int count, int depth, void* chunk);
void multiply_tiles(const Panel& panel, const void* tiles, int columns, uint8_t* const* out);
void attend(Attention& attention, const Cells& cells);

namespace narrow {
Rounding round_q8(const float* x, int8_t* quants);
float round_q8_K(const float* x, int8_t* quants);
void round_column(Type weights, const float* x, int64_t depth, void* to);
// `round_column` without the corrections, which only the dot products use.
void round_blocks(Type weights, const float* x, int64_t depth, void* to);
}  // namespace narrow

// The parts of what `round_column` writes.
struct RoundedColumn {
  RoundedColumn(const void* memory, int64_t depth)
      : quants(static_cast<int8_t*>(const_cast<void*>(memory))),
        scales(reinterpret_cast<float*>(quants + depth)),
        sums(scales + depth / 32),
        corrections(reinterpret_cast<int32_t*>(sums + depth / 16)) {}

  int8_t* quants;
  float* scales;         // one for each 32 values
  float* sums;           // of the values in each of the weights' groups, if those have minima
  int32_t* corrections;  // each four quants' sum, times the weights' lowest quant
};

}  // namespace ggnb::GGNB_TARGET
