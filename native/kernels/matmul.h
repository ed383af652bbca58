// The blocked matrix product, for any kernel that needs one.
#pragma once

#include "core/kernel.h"

namespace ggnb {

// MUL_MAT: (k, m) and (k, n) give (m, n), and along axes 2 and 3 neighbouring matrices of `b` share
// one of `a`. The operands have any type and strides; `dst` is f32 with contiguous rows. With
// `node.rounding`, `b` is rounded as ggml rounds it for `a`'s type. It runs its own parallel loops.
void matmul(const Node& node, const Tensor& a, const Tensor& b, const Tensor& dst);

}  // namespace ggnb
