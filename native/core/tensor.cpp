#include "core/tensor.h"

#include <algorithm>
#include <string>

#include "core/routines.h"
#include "quants/encode.h"

namespace ggnb {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 40, kMaxBytes = int64_t{1} << 44;

int64_t load_integer(Type type, const uint8_t* element) {
  require(is_integer(type), "indices and positions must have an integer type");
  if (type == Type::i8) return load<int8_t>(element);
  if (type == Type::i16) return load<int16_t>(element);
  return type == Type::i32 ? load<int32_t>(element) : load<int64_t>(element);
}

}  // namespace

Type type_named(std::string_view name) {
  for (int i = 0; i < kTypeCount; ++i) {
    if (name == kTypes[i].name) return static_cast<Type>(i);
  }
  throw Failure("there is no decoder for the type " + std::string(name));
}

bool Tensor::contiguous() const {
  const Four dense = Layout::dense(type, ne).nb;
  for (int axis = 1; axis < 4; ++axis) {
    if (ne[axis] > 1 && nb[axis] != dense[axis]) return false;
  }
  return rows_contiguous();
}

bool Tensor::may_overlap() const {
  std::array<int, 4> axes{0, 1, 2, 3};
  std::sort(axes.begin(), axes.end(), [&](int a, int b) { return nb[a] < nb[b]; });
  int64_t extent = info(type).size;
  for (const int axis : axes) {
    const int64_t steps = ne[axis] / (axis ? 1 : info(type).block) - 1;
    if (steps > 0 && nb[axis] < extent) return true;
    extent += steps * nb[axis];
  }
  return false;
}

int64_t Tensor::integer(int64_t i0, int64_t i1, int64_t i2, int64_t i3) const {
  return load_integer(type, at(i0, i1, i2, i3));
}

double Tensor::convert(const uint8_t* element, int64_t i0) const {
  if (is_integer(type)) return static_cast<double>(load_integer(type, element));
  if (type == Type::f64) return load<double>(element);
  if (type == Type::f16) return from_f16(load<uint16_t>(element));
  float block[kLargestBlock];
  codec(type).decode(element, block, info(type).block);
  return block[i0 % info(type).block];
}

void Tensor::assign(uint8_t* element, double value) const {
  const float single = static_cast<float>(value);
  switch (type) {
    case Type::f32:
      return store(element, single);
    case Type::f16:
      return store(element, to_f16(single));
    case Type::bf16:
      return store(element, to_bf16(single));
    case Type::f64:
      return store(element, value);
    case Type::f8_e4m3:
      return store(element, to_e4m3(single));
    case Type::i8:
      return store(element, truncated<int8_t>(value));
    case Type::i16:
      return store(element, truncated<int16_t>(value));
    case Type::i32:
      return store(element, truncated<int32_t>(value));
    case Type::i64:
      return store(element, truncated<int64_t>(value));
    default:
      fail("the result cannot have a quantised type");
  }
}

uint8_t* Tensor::span(Row r, int64_t first, int64_t count) const {
  uint8_t* start = at(first, r.i1, r.i2, r.i3);
  require(count > 0 && count <= ne[0] - first, "the operands' rows differ in length");
  require(((first | count) & (info(type).block - 1)) == 0, "a block cannot be split");
  return start;
}

bool Tensor::holds_floats(const uint8_t* start) const {
  return type == Type::f32 && rows_contiguous() &&
         reinterpret_cast<uintptr_t>(start) % alignof(float) == 0;
}

const float* Tensor::read(Row r, int64_t first, int64_t count, float* spare) const {
  const float* values = destination(r, first, count, spare);
  if (values == spare) read_into(r, first, count, spare);
  return values;
}

void Tensor::read_into(Row r, int64_t first, int64_t count, float* to) const {
  if (count == 0) return;
  const uint8_t* from = span(r, first, count);
  const auto decode = codec(type).decode;
  const int block = info(type).block;
  if (rows_contiguous()) {
    decode(from, to, count);
  } else if (type == Type::f32) {
    for (int64_t i = 0; i < count; ++i) to[i] = load<float>(from + i * nb[0]);
  } else if (type == Type::f16) {
    for (int64_t i = 0; i < count; ++i) to[i] = from_f16(load<uint16_t>(from + i * nb[0]));
  } else {
    for (int64_t i = 0; i * block < count; ++i) decode(from + i * nb[0], to + i * block, block);
  }
}

float* Tensor::destination(Row r, int64_t first, int64_t count, float* spare) const {
  if (count == 0) return spare;
  uint8_t* start = span(r, first, count);
  return holds_floats(start) ? reinterpret_cast<float*>(start) : spare;
}

void Tensor::write(Row r, int64_t first, int64_t count, const float* values) const {
  if (count == 0) return;
  uint8_t* to = span(r, first, count);
  if (is_quantised(type)) {
    const int block = info(type).block;
    for (int64_t i = 0; i * block < count; ++i) encode(type, values + i * block, to + i * nb[0]);
  } else if (type == Type::f32 && rows_contiguous()) {
    if (to != reinterpret_cast<const uint8_t*>(values)) std::memcpy(to, values, count * 4);
  } else if (type == Type::f16 && rows_contiguous()) {
    routines().encode_f16(values, to, count);
  } else {
    for (int64_t i = 0; i < count; ++i) assign(to + i * nb[0], values[i]);
  }
}

Layout Layout::dense(Type type, Four ne) {
  const int64_t row = bytes_of(type, ne[0]);
  return {type, ne, {info(type).size, row, row * ne[1], row * ne[1] * ne[2]}, 0};
}

void Layout::check(int64_t capacity) const {
  require(offset >= 0 && offset <= kMaxBytes, "an offset is negative or past 2^44 bytes");
  require(capacity >= 0 && capacity <= kMaxBytes, "a buffer's size is negative or past 2^44 bytes");
  int64_t elements = 1;
  for (int axis = 0; axis < 4; ++axis) {
    require(ne[axis] >= 0 && ne[axis] <= kMaxElements / elements,
            "ne is negative or past 2^40 elements");
    require(nb[axis] >= 0 && nb[axis] <= kMaxBytes, "nb is negative or past 2^44 bytes");
    elements *= std::max<int64_t>(ne[axis], 1);
  }
  require(ne[0] % info(type).block == 0, "a row is not a whole number of blocks");
  if (ne[0] * ne[1] * ne[2] * ne[3] == 0) return;
  int64_t room = capacity - offset - info(type).size;
  for (int axis = 0; axis < 4; ++axis) {
    const int64_t steps = ne[axis] / (axis ? 1 : info(type).block) - 1;
    require(room >= 0 && (steps == 0 || nb[axis] <= room / steps),
            "a tensor reaches past the end of its buffer");
    room -= steps * nb[axis];
  }
}

Tensor Layout::over(const uint8_t* buffer) const {
  Tensor tensor{type, ne, nb, const_cast<uint8_t*>(buffer)};
  if (tensor.size() > 0) tensor.data += offset;
  return tensor;
}

}  // namespace ggnb
