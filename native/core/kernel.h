// All that a file in kernels/ needs. It registers itself:
//
//   void sum_rows(const Node& node) {
//     const Tensor& a = node.src(0);
//     node.for_rows(node.dst, a.ne[0], [&](Row r) {
//       double sum = 0;
//       for (int64_t i = 0; i < a.ne[0]; ++i) sum += a.get(i, r);
//       node.dst.set(sum, 0, r);
//     });
//   }
//   const Kernel kSumRows("SUM_ROWS", sum_rows);
//
// A kernel writes every element of `dst`, which is never empty and overlaps no source. Sources may
// be empty. Results must not depend on which thread runs which row.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "core/memory.h"
#include "core/pool.h"
#include "core/tensor.h"

namespace ggnb {

constexpr int kMaxSources = 10, kParamSlots = 16;

// Uninitialised memory for `count` values, on the stack if they are few.
template <class T = float>
class Scratch {
 public:
  explicit Scratch(int64_t count) {
    if (count <= kLocal) return;
    heap_ = allocate(count, sizeof(T));
    data_ = reinterpret_cast<T*>(heap_.get());
  }
  Scratch(const Scratch&) = delete;
  operator T*() { return data_; }

 private:
  static constexpr int64_t kLocal = 8192 / sizeof(T);
  alignas(64) T local_[kLocal];
  Memory heap_;
  T* data_ = local_;
};

// Memory that lasts from one node of a run to the next, with a key that says what it holds.
struct Memo {
  std::vector<int64_t> key;  // empty if nothing that another node could use
  Memory bytes;
  int64_t size = 0;
};

// One node, as its kernel sees it.
struct Node {
  Tensor dst;
  std::array<std::optional<Tensor>, kMaxSources> sources;
  const std::array<int32_t, kParamSlots>& params;  // ggml 1.0's op_params
  bool rounding;                                   // whether to round where ggml's CPU backend does
  Team& team;
  Memo& memo;
  std::array<int64_t, kMaxSources> buffers;  // of the sources; a number always has the same bytes

  bool has(int slot) const { return sources.at(slot).has_value(); }
  const Tensor& src(int slot) const {
    require(has(slot), "an operand is missing");
    return *sources[slot];
  }

  int32_t integer(int slot) const { return params.at(slot); }
  float real(int slot) const { return bit_cast<float>(params.at(slot)); }

  // An element of source `slot` that must lie in [0, bound).
  int64_t index(int slot, int64_t bound, int64_t i0, int64_t i1 = 0, int64_t i2 = 0,
                int64_t i3 = 0) const {
    const int64_t found = src(slot).integer(i0, i1, i2, i3);
    if (found < 0 || found >= bound) throw BadIndex{slot, found, bound};
    return found;
  }

  // Rounds values in place to `type`, as ggml does in a hidden buffer, if `rounding` is on.
  void round_to(Type type, float* values, int64_t count) const;

  // Calls `task(i)` for each i below `count`, in parallel; one takes about `cost` operations.
  // Loops do not nest. Ctrl-C is noticed between calls.
  template <class Task>
  void for_each(int64_t count, int64_t cost, const Task& task) const {
    team.for_ranges(count, cost, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) task(i);
    });
  }

  // Calls `task(row)` for each row of `t`, in the same way.
  template <class Task>
  void for_rows(const Tensor& t, int64_t cost, const Task& task) const {
    for_each(t.rows(), cost + kRowCost, [&](int64_t i) { task(t.row(i)); });
  }

  // Sets each element of `dst` to `value(i0, i1, i2, i3)`, in the same way.
  template <class Value>
  void generate(int64_t cost, const Value& value) const {
    for_each(dst.size(), cost + 8, [&](int64_t i) {
      const Row r = dst.row(i / dst.ne[0]);
      dst.set(value(i % dst.ne[0], r.i1, r.i2, r.i3), i % dst.ne[0], r);
    });
  }

  static constexpr int64_t kRowCost = 32;
};

// Constructing one enters it in the table, under the name that `ggml_op_desc` gives the op.
struct Kernel {
  // `target` is the slot that only names the memory to be written, and is never read. For such a
  // kernel `dst` starts with that memory's old contents.
  Kernel(const char* op, void (*run)(const Node&), int target = -1);

  static const Kernel& find(const std::string& op);
  static std::vector<std::string> names();

  void (*run)(const Node&);
  int target;
};

}  // namespace ggnb
