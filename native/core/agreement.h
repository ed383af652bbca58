// How near a result is to its recomputation, in one pass. audit/limits.py chooses the bound.
#pragma once

#include "core/pool.h"
#include "core/tensor.h"

namespace ggnb {

// An element's limit: `floor`, plus a share of its own size and of three sizes of its row.
struct Bound {
  double floor, own, mean, typical, largest;
};

// With d the difference, and e the expected value.
struct Agreement {
  double excess = 0;             // the largest |d| / limit; infinite if any is not a number
  double error = 0, energy = 0;  // Σd², Σe²
  double pull = 0, weight = 0;   // Σd·e / limit², Σe² / limit²
  bool degenerate = false;       // an expected row is all zeros, or is not finite
};

// Both have the same shape, and values that f32 holds. Equal infinities agree.
Agreement agreement(const Tensor& actual, const Tensor& expected, Bound bound, Team& team);

}  // namespace ggnb
