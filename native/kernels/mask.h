// What a mask adds to attention scores.
#pragma once

#include "core/kernel.h"
#include "core/routines.h"

namespace ggnb {

// The ALiBi slope of a head; 1 without `max_bias`.
inline float alibi_slope(float max_bias, int64_t head, int64_t heads) {
  if (!(max_bias > 0)) return 1;
  const int64_t first = int64_t{1} << std::ilogb(heads);
  return std::exp2(-max_bias * (head < first ? head + 1.0 : head - first + 0.5) / first);
}

// Terms `first` to `first + count` for the query at (token, head, batch).
inline void read_mask(const Tensor& mask, Row query, float slope, int64_t first, int64_t count,
                      float* terms) {
  const Row shared = mask.repeated({0, query.i2, query.i3});
  mask.read_into({query.i1, shared.i2, shared.i3}, first, count, terms);
  if (slope != 1) routines().affine(terms, 0, slope, 0, terms, count);
}

}  // namespace ggnb
