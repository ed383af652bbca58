#include "simd/target.h"

#define GGNB_QUOTE(name) #name
#define GGNB_NAME(target) GGNB_QUOTE(target)

namespace ggnb::GGNB_TARGET {

// Constant, so that no instruction of this target runs before the processor has been asked.
constexpr Routines kRoutines = [] {
  Routines r{};
  r.name = GGNB_NAME(GGNB_TARGET);
  r.codecs = kCodecs;
  r.tile_columns = kTile;
  r.encode_f16 = encode_f16;
  r.moments = moments;
  r.arithmetic = arithmetic;
  r.affine = affine;
  r.total = total;
  r.squares = squares;
  r.swish = swish;
  r.soft_max = soft_max;
  r.sinusoids = sinusoids;
  r.rotate = rotate;
  r.to_lanes = to_lanes;
  r.from_lanes = from_lanes;
  r.round_q8 = narrow::round_q8;
  r.round_q8_K = narrow::round_q8_K;
  r.round_column = narrow::round_column;
  r.chunk_bytes = chunk_bytes;
  r.pack_chunk = pack_chunk;
  r.multiply_tiles = multiply_tiles;
  r.attend = attend;
  return r;
}();

}  // namespace ggnb::GGNB_TARGET
