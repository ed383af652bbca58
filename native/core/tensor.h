// A tensor as ggml lays it out, with access to its elements for any type and strides.
#pragma once

#include <array>
#include <cstdint>

#include "core/error.h"
#include "core/scalar.h"
#include "core/types.h"

namespace ggnb {

using Four = std::array<int64_t, 4>;

// A position on axes 1 to 3.
struct Row {
  int64_t i1 = 0, i2 = 0, i3 = 0;
};

// Every accessor checks its indices, so a kernel that keeps to them cannot leave its buffers.
struct Tensor {
  Type type = Type::f32;
  Four ne{}, nb{};
  uint8_t* data = nullptr;

  int64_t rows() const { return ne[1] * ne[2] * ne[3]; }
  int64_t size() const { return ne[0] * rows(); }
  bool rows_contiguous() const { return nb[0] == info(type).size || ne[0] <= info(type).block; }
  bool contiguous() const;
  bool may_overlap() const;  // whether two elements could have the same address

  // The `index`-th row, counting axis 1 fastest.
  Row row(int64_t index) const {
    if (ne[2] * ne[3] == 1) return {index};
    require(rows() > 0, "an operand is empty");
    return {index % ne[1], index / ne[1] % ne[2], index / ne[1] / ne[2]};
  }

  // The row that stands at `r` when this tensor is repeated to a larger shape.
  Row repeated(Row r) const { return {wrap(r.i1, 1), wrap(r.i2, 2), wrap(r.i3, 3)}; }

  // The address of an element, or of the block that holds it.
  uint8_t* at(int64_t i0, int64_t i1 = 0, int64_t i2 = 0, int64_t i3 = 0) const {
    require(within(i0, 0) && within(i1, 1) && within(i2, 2) && within(i3, 3),
            "the operands' shapes do not fit together");
    if (is_quantised(type)) i0 /= info(type).block;
    return data + i0 * nb[0] + i1 * nb[1] + i2 * nb[2] + i3 * nb[3];
  }
  uint8_t* at(Row r) const { return at(0, r.i1, r.i2, r.i3); }

  // One element of any type. A double holds all but the largest i64 values exactly.
  double get(int64_t i0, int64_t i1 = 0, int64_t i2 = 0, int64_t i3 = 0) const {
    const uint8_t* element = at(i0, i1, i2, i3);
    return type == Type::f32 ? load<float>(element) : convert(element, i0);
  }
  double get(int64_t i0, Row r) const { return get(i0, r.i1, r.i2, r.i3); }

  // One element of an integer type, exactly.
  int64_t integer(int64_t i0, int64_t i1 = 0, int64_t i2 = 0, int64_t i3 = 0) const;

  // Writes one element of any type but a quantised one. Integers are `truncated`.
  void set(double value, int64_t i0, int64_t i1 = 0, int64_t i2 = 0, int64_t i3 = 0) const {
    uint8_t* element = at(i0, i1, i2, i3);
    type == Type::f32 ? store(element, static_cast<float>(value)) : assign(element, value);
  }
  void set(double value, int64_t i0, Row r) const { set(value, i0, r.i1, r.i2, r.i3); }

  // `count` values of a row from `first` on, in whole blocks, as f32: in place if they are stored
  // so, and otherwise decoded into `spare`.
  const float* read(Row r, int64_t first, int64_t count, float* spare) const;
  const float* read(Row r, float* spare) const { return read(r, 0, ne[0], spare); }

  // The same values, always in `to`.
  void read_into(Row r, int64_t first, int64_t count, float* to) const;

  // Where to compute the values that `write` will get: in place if possible, or else in `spare`.
  float* destination(Row r, int64_t first, int64_t count, float* spare) const;
  float* destination(Row r, float* spare) const { return destination(r, 0, ne[0], spare); }

  // Stores values, rounded or quantised to this tensor's type.
  void write(Row r, int64_t first, int64_t count, const float* values) const;
  void write(Row r, const float* values) const { write(r, 0, ne[0], values); }

 private:
  bool within(int64_t index, int axis) const { return index >= 0 && index < ne[axis]; }
  int64_t wrap(int64_t index, int axis) const {
    return index < ne[axis] ? index : ne[axis] > 1 ? index % ne[axis] : 0;
  }
  uint8_t* span(Row r, int64_t first, int64_t count) const;
  bool holds_floats(const uint8_t* start) const;
  double convert(const uint8_t* element, int64_t i0) const;
  void assign(uint8_t* element, double value) const;
};

// Where a tensor lies in a buffer.
struct Layout {
  Type type = Type::f32;
  Four ne{}, nb{};
  int64_t offset = 0;

  static Layout dense(Type type, Four ne);

  // Fails unless a buffer of `capacity` bytes holds every element.
  void check(int64_t capacity) const;

  // Only for a layout that has been checked against this buffer.
  Tensor over(const uint8_t* buffer) const;
};

}  // namespace ggnb
