#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "io.h"

namespace ggnb {

// As a SEEN record holds them. `min` to `sum` cover the finite elements.
struct Stats {
  uint64_t count;
  double min, max, mean, std, sum;
  uint64_t nan, pos_inf, neg_inf, zero;
};

// Of elements that lie end to end. Quantised types have none.
std::optional<Stats> stats_of(std::string_view type, Span bytes);

}  // namespace ggnb
