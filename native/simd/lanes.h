// Moves arrays into the lanes of vectors, and back.
#pragma once

#include "simd/target.h"

namespace ggnb::GGNB_TARGET {

constexpr int kVectors = kTile / kLanes;

// to[i][vector] gets the i-th four bytes of each of kLanes arrays.
void interleave(const void* const* from, int64_t count, Floats (*to)[kVectors], int vector);

// The i-th float of each of `lanes` arrays, at any alignment, gets its lane of `vector(i)`.
template <class Element, class Vector>
GGNB_INLINE void deinterleave(Element* const* to, int lanes, int64_t count, const Vector& vector) {
  const auto at = [&](int lane, int64_t i) { return reinterpret_cast<char*>(to[lane]) + 4 * i; };
  int64_t i = 0;
  for (; i < count && count >= kLanes; i += kLanes) {
    if (i > count - kLanes) i = count - kLanes;  // the last square may overlap the one before
    Floats square[kLanes];
    GGNB_UNROLL
    for (int j = 0; j < kLanes; ++j) square[j] = vector(i + j);
    transpose(square);
    for (int lane = 0; lane < lanes; ++lane) store(at(lane, i), square[lane]);
  }
  for (; i < count; ++i) {
    const Floats values = vector(i);
    for (int lane = 0; lane < lanes; ++lane) store(at(lane, i), values[lane]);
  }
}

}  // namespace ggnb::GGNB_TARGET
