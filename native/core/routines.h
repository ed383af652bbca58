// The inner loops. simd/ writes each once, and is compiled for several instruction sets.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/types.h"

namespace ggnb {

// Sums over finite f32 values.
struct Moments {
  float min, max;
  int64_t zeros;
  double sum, squares;  // Σx, and Σ(x - x[0])²
};

// What can be done with the stored values of one type. Counts are of values, in whole blocks.
struct Codec {
  void (*decode)(const uint8_t* from, float* to, int64_t count);
};

struct Routines {
  const char* name;
  const Codec* codecs;
  void (*encode_f16)(const float* from, uint8_t* to, int64_t count);
  Moments (*moments)(const float* x, int64_t count);
};

// Those of the best target that this processor can run, unless `use_target` chose another.
const Routines& routines();

inline const Codec& codec(Type type) { return routines().codecs[static_cast<int>(type)]; }

// For tests: the targets that this processor can run, best last, and a way to choose among them.
std::vector<std::string> targets();
void use_target(const std::string& name);

}  // namespace ggnb
