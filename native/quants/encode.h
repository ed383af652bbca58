// Quantises as ggml's CPU backend does when it copies into a block type.
#pragma once

#include <cstdint>

#include "core/types.h"

namespace ggnb {

// Writes one block. Fails for the types that need a search: the K-quants and I-quants.
void encode(Type type, const float* values, uint8_t* block);

}  // namespace ggnb
