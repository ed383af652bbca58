// Whole tensors: their values and their summary.
#pragma once

#include "core/pool.h"
#include "core/tensor.h"

namespace ggnb {

// `min` to `sum` cover the finite elements. With none, `sum` is 0 and the other four are NaN.
struct Stats {
  double min, max, mean, deviation, sum;
  int64_t nan, pos_inf, neg_inf, zero;
};

Stats stats(const Tensor& tensor, Team& team);

// Decodes `count` contiguous values.
void decode(Type type, const uint8_t* from, float* to, int64_t count, Team& team);

}  // namespace ggnb
