// How native code refuses its input. The bindings turn these into Python exceptions.
#pragma once

#include <cstdint>
#include <stdexcept>

namespace ggnb {

struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Source `slot` of the running node holds an index outside [0, bound).
struct BadIndex {
  int slot;
  int64_t index, bound;
};

[[noreturn, gnu::cold, gnu::noinline]] inline void fail(const char* message) {
  throw Failure(message);
}

inline void require(bool condition, const char* message) {
  if (!condition) fail(message);
}

}  // namespace ggnb
