// The activations that the unary ops and the gated units share, over `count` values.
#pragma once

#include "core/kernel.h"

namespace ggnb {

using Activation = void (*)(const Node& node, const float* x, float* y, int64_t count);

void silu(const Node& node, const float* x, float* y, int64_t count);
void gelu(const Node& node, const float* x, float* y, int64_t count);
void gelu_quick(const Node& node, const float* x, float* y, int64_t count);
void gelu_erf(const Node& node, const float* x, float* y, int64_t count);

}  // namespace ggnb
