// Ops that only move elements, and ACC, which adds where SET writes.
#include "kernels/copy.h"

namespace ggnb {
namespace {

int64_t wrapped(int64_t index, int64_t length) {
  require(length > 0, "the operand is empty");
  return index >= 0 && index < length ? index : (index % length + length) % length;
}

// Copies to each element the one at `origin(index, axis)` along each axis, or 0 where that is -1.
template <class Origin>
void gather(const Node& node, const Origin& origin) {
  const Tensor &a = node.src(0), &dst = node.dst;
  require(a.type == dst.type && !is_quantised(a.type), "the types do not fit");
  const int size = info(a.type).size;
  node.for_rows(dst, 4 * dst.ne[0], [&](Row r) {
    const int64_t j1 = origin(r.i1, 1), j2 = origin(r.i2, 2), j3 = origin(r.i3, 3);
    for (int64_t i = 0; i < dst.ne[0]; ++i) {
      const int64_t j0 = origin(i, 0);
      uint8_t* to = dst.at(i, r.i1, r.i2, r.i3);
      std::min({j0, j1, j2, j3}) == -1 ? std::memset(to, 0, size)
                                       : std::memcpy(to, a.at(j0, j1, j2, j3), size);
    }
  });
}

void repeat(const Node& node) {
  const Four& ne = node.src(0).ne;
  gather(node, [&](int64_t i, int axis) { return wrapped(i, ne[axis]); });
}

void roll(const Node& node) {
  const Four& ne = node.src(0).ne;
  gather(node, [&](int64_t i, int axis) { return wrapped(i - node.integer(axis), ne[axis]); });
}

void pad(const Node& node) {
  const Four& ne = node.src(0).ne;
  const bool circular = node.integer(8);
  gather(node, [&](int64_t i, int axis) {
    const int64_t j = i - node.integer(2 * axis);
    return circular ? wrapped(j, ne[axis]) : j >= 0 && j < ne[axis] ? j : -1;
  });
}

void pad_reflect_1d(const Node& node) {
  const int64_t left = node.integer(0), last = node.src(0).ne[0] - 1;
  gather(node, [&](int64_t i, int axis) {
    return axis ? i : last - std::abs(last - std::abs(i - left));
  });
}

void concat(const Node& node) {
  const int axis = node.integer(0);
  require(axis >= 0 && axis < 4, "there is no such axis");
  int64_t done = 0;
  for (const Tensor& part : {node.src(0), node.src(1)}) {
    if (part.size() == 0) continue;
    Four start{};
    start[axis] = done;
    done += part.ne[axis];
    Tensor place = node.dst;
    place.ne[axis] = part.ne[axis];
    require(part.type == place.type && part.ne == place.ne && done <= node.dst.ne[axis],
            "the operands do not fit together");
    place.data = node.dst.at(start[0], start[1], start[2], start[3]);
    copy(node, part, place);
  }
  require(done == node.dst.ne[axis], "the operands do not fill the result");
}

// The window's strides count the bytes of a contiguous result. Its rows may overlap.
template <bool add>
void write_window(const Node& node) {
  const Tensor &b = node.src(1), &dst = node.dst;
  require(b.type == dst.type || add, "the types do not fit");
  require(!is_quantised(dst.type), "the result cannot be quantised");
  copy(node, node.src(0), dst);
  if (b.size() == 0) return;
  const int64_t size = info(dst.type).size;
  const Layout window{
      dst.type, b.ne, {size, node.integer(0), node.integer(1), node.integer(2)}, node.integer(3)};
  window.check(dst.size() * size);
  for (int64_t row = 0; row < b.rows(); ++row) {
    node.team.check_in();
    const auto [i1, i2, i3] = b.row(row);
    const int64_t first =
        (window.offset + i1 * window.nb[1] + i2 * window.nb[2] + i3 * window.nb[3]) / size;
    for (int64_t i = 0; i < b.ne[0]; ++i) {
      const int64_t j0 = (first + i) % dst.ne[0];
      const Row r = dst.row((first + i) / dst.ne[0]);
      if (add) {
        dst.set(dst.get(j0, r) + b.get(i, i1, i2, i3), j0, r);
      } else {
        std::memcpy(dst.at(j0, r.i1, r.i2, r.i3), b.at(i, i1, i2, i3), size);
      }
    }
  }
}

const Kernel kAcc("ACC", write_window<true>);
const Kernel kConcat("CONCAT", concat);
const Kernel kPad("PAD", pad);
const Kernel kPadReflect1d("PAD_REFLECT_1D", pad_reflect_1d);
const Kernel kRepeat("REPEAT", repeat);
const Kernel kRoll("ROLL", roll);
const Kernel kSet("SET", write_window<false>);

}  // namespace
}  // namespace ggnb
