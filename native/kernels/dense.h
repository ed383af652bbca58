// For kernels that are simplest on flat f32 arrays.
#pragma once

#include "kernels/copy.h"

namespace ggnb {

// Contiguous f32 values of its own, with checked access.
class Dense {
 public:
  // Zeros.
  explicit Dense(Four ne) : Dense(Layout::dense(Type::f32, ne)) {
    std::fill_n(values_, size_, 0.0f);
  }

  // A copy of `from`.
  Dense(const Node& node, const Tensor& from) : Dense(Layout::dense(Type::f32, from.ne)) {
    if (size_ > 0) copy(node, from, tensor_);
  }

  float* span(int64_t first, int64_t count) const {
    require(first >= 0 && count >= 0 && count <= size_ - first,
            "the operands' shapes do not fit together");
    return values_ + first;
  }
  float& operator[](int64_t index) const { return *span(index, 1); }

  // The `index`-th run of `count` values.
  float* run(int64_t index, int64_t count) const {
    require(count == 0 || index < size_ / count, "the operands' shapes do not fit together");
    return span(index * count, count);
  }

  // The `index`-th matrix of this size.
  Tensor matrix(int64_t columns, int64_t rows, int64_t index = 0) const {
    const auto* start = reinterpret_cast<uint8_t*>(run(index, product({columns, rows})));
    return Layout::dense(Type::f32, {columns, rows, 1, 1}).over(start);
  }

  const Tensor& tensor() const { return tensor_; }
  void store(const Node& node) const { copy(node, tensor_, node.dst); }

  // Refuses lengths whose product no tensor could have.
  static int64_t product(std::initializer_list<int64_t> lengths) {
    int64_t total = 1;
    for (const int64_t n : lengths) {
      require(n >= 0 && !__builtin_mul_overflow(total, n, &total) && total <= int64_t{1} << 44,
              "a size is out of range");
    }
    return total;
  }

 private:
  explicit Dense(const Layout& layout)
      : size_(product({layout.ne[0], layout.ne[1], layout.ne[2], layout.ne[3]})),
        memory_(size_),
        values_(memory_),
        tensor_(layout.over(reinterpret_cast<uint8_t*>(values_))) {}

  int64_t size_;
  Scratch<float> memory_;
  float* values_;
  Tensor tensor_;
};

inline Tensor transposed(Tensor t) {
  std::swap(t.ne[0], t.ne[1]);
  std::swap(t.nb[0], t.nb[1]);
  return t;
}

}  // namespace ggnb
