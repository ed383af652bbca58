#pragma once

#include "core/kernel.h"

namespace ggnb {

// Writes the elements of `from` to `to` in order, converted to its type. Shapes may differ.
void copy(const Node& node, const Tensor& from, const Tensor& to);

}  // namespace ggnb
