#include "simd/target.h"

#define GGNB_QUOTE(name) #name
#define GGNB_NAME(target) GGNB_QUOTE(target)

namespace ggnb::GGNB_TARGET {

constexpr Routines kRoutines = {GGNB_NAME(GGNB_TARGET), kCodecs, encode_f16, moments};

}  // namespace ggnb::GGNB_TARGET
