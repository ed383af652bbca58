// Rotary position embeddings: pairs of channels turn by a position times a frequency.
#include "core/kernel.h"
#include "core/routines.h"

namespace ggnb {
namespace {

enum Mode { kNormal = 0, kNeox = 2, kMulti = 8, kVision = 24, kInterleaved = 40 };

struct Pair {
  int64_t stream;  // which of a token's four positions turns it
  double speed;    // radians for each step of that position
};

// Sets the pair's stream, and gives the rank of its frequency.
int64_t assign_stream(const Node& node, int64_t index, Pair& pair) {
  const int mode = node.integer(2);
  const auto section = [&](int64_t stream) -> int64_t { return node.integer(11 + stream); };
  pair.stream = 0;
  if (!(mode & kMulti)) return index;
  const int64_t period = section(0) + section(1) + section(2) + section(3);
  require(period > 0, "this mode needs sections");
  int64_t sector = index % period;
  if (mode == kInterleaved) {
    pair.stream = sector < 3 * section(sector % 3) ? sector % 3 : 3;
    return index;
  }
  while (pair.stream < 3 && sector >= section(pair.stream)) sector -= section(pair.stream++);
  const bool restarts = mode == kVision && (pair.stream == 0 || section(pair.stream - 1) > 0);
  return restarts ? sector : index;
}

// YaRN leaves the fast pairs as they are, scales the slow ones, and blends those between.
double frequency_scale(const Node& node, int64_t index) {
  constexpr double kTurn = 6.283185307179586;
  const double dims = node.integer(1), scale = node.real(6), extrapolation = node.real(7);
  if (extrapolation == 0) return scale;
  const auto pair_that_turns = [&](double turns) {
    return dims * std::log(node.integer(4) / (turns * kTurn)) /
           (2 * std::log(double{node.real(5)}));
  };
  double low = pair_that_turns(node.real(9)), high = pair_that_turns(node.real(10));
  if (node.integer(3) == 0) low = std::floor(low), high = std::ceil(high);
  low = std::max(0.0, low), high = std::min(dims - 1, high);
  const double ramp = 1 - std::clamp((index - low) / std::max(0.001, high - low), 0.0, 1.0);
  return scale * (1 - ramp * extrapolation) + ramp * extrapolation;
}

template <int direction>
void rope(const Node& node) {
  const Tensor &a = node.src(0), &positions = node.src(1), &dst = node.dst;
  const int mode = node.integer(2);
  const int64_t dims = node.integer(1), start = node.integer(15), tokens = dst.ne[2];
  const int64_t count = mode == kVision ? dims : dims / 2;
  require(count >= 0 && start >= 0 && start + 2 * count <= dst.ne[0],
          "the rotated channels must lie within a row");

  Scratch<Pair> pairs(count);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t rank = assign_stream(node, i, pairs[i]);
    pairs[i].speed = frequency_scale(node, i) * std::pow(double{node.real(5)}, -2.0 * rank / dims);
    if (node.has(2)) pairs[i].speed /= node.src(2).get(i);
  }
  double magnitude = node.real(8);
  if (node.real(7) != 0) magnitude *= 1 - 0.1 * std::log(double{node.real(6)});

  const int64_t step = mode == kNormal ? 2 : 1, partner = mode == kNormal ? 1 : count;
  node.for_each(tokens * dst.ne[3], 10 * count + dst.ne[0] * dst.ne[1], [&](int64_t task) {
    const int64_t token = task % tokens;
    Scratch<double> angles(count), cosines(count), sines(count);
    for (int64_t i = 0, position = 0; i < count; ++i) {
      if (i == 0 || pairs[i].stream != pairs[i - 1].stream) {
        position = positions.integer(pairs[i].stream * tokens + token);
      }
      angles[i] = position * pairs[i].speed;
    }
    routines().sinusoids(angles, count, cosines, sines);
    Scratch own(2 * count), other(2 * count), spare(dst.ne[0]);
    for (int64_t i = 0; i < count; ++i) {
      own[i * step] = own[i * step + partner] = cosines[i] * magnitude;
      other[i * step] = -(other[i * step + partner] = sines[i] * magnitude * direction);
    }
    for (int64_t head = 0; head < dst.ne[1]; ++head) {
      const Row r{head, token, task / tokens};
      float* row = dst.destination(r, spare);
      a.read_into(r, 0, dst.ne[0], row);
      routines().rotate(row + start, count, mode == kNormal, own, other);
      dst.write(r, row);
    }
  });
}

const Kernel kRope("ROPE", rope<1>);
const Kernel kRopeBack("ROPE_BACK", rope<-1>);

}  // namespace
}  // namespace ggnb
