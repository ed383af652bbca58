// What the files of this folder define for `Routines`, which describes each.
#pragma once

#include "core/routines.h"
#include "simd/simd.h"

namespace ggnb::GGNB_TARGET {

extern const Routines kRoutines;
extern const Codec kCodecs[kTypeCount];

void encode_f16(const float* from, uint8_t* to, int64_t count);
Moments moments(const float* x, int64_t count);

}  // namespace ggnb::GGNB_TARGET
