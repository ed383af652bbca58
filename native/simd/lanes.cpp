#include "simd/lanes.h"

namespace ggnb::GGNB_TARGET {

void interleave(const void* const* from, int64_t count, Floats (*to)[kVectors], int vector) {
  const auto at = [&](int lane, int64_t i) { return static_cast<const char*>(from[lane]) + 4 * i; };
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Floats square[kLanes];
    GGNB_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) square[lane] = load<Floats>(at(lane, i));
    transpose(square);
    GGNB_UNROLL
    for (int j = 0; j < kLanes; ++j) store(&to[i + j][vector], square[j]);
  }
  for (; i < count; ++i) {
    float values[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = load<float>(at(lane, i));
    store(&to[i][vector], load<Floats>(values));
  }
}

void to_lanes(const float* const* arrays, int count, int64_t size, float* tile) {
  for (int vector = 0; count > 0; ++vector, count -= kLanes, arrays += kLanes) {
    const void* lanes[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = arrays[lane < count ? lane : 0];
    interleave(lanes, size, reinterpret_cast<Floats(*)[kVectors]>(tile), vector);
  }
}

void from_lanes(const float* tile, const float* factors, int count, int64_t size,
                float* const* arrays) {
  for (int first = 0; first < count; first += kLanes) {
    const Floats factor = load<Floats>(factors + first);
    deinterleave(arrays + first, count - first < kLanes ? count - first : kLanes, size,
                 [&](int64_t i) { return load<Floats>(tile + i * kTile + first) * factor; });
  }
}

}  // namespace ggnb::GGNB_TARGET
