// Which bytes a tensor covers, and how to read them wherever they are.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "ggml.h"
#include "io.h"

namespace ggnb {

// Bytes of a root: a tensor that owns its memory.
struct Range {
  uint64_t start, length;
};
using Ranges = std::vector<Range>;

// Adds the ranges of `tensor`'s elements within its root.
void add_ranges(const Api& api, const Tensor* tensor, Ranges& ranges);
// Sorted, joined where they touch, and cut to `capacity`.
Ranges merged(Ranges ranges, uint64_t capacity);
// The bytes of `ranges` that are not in `holes`. Both must be merged.
Ranges without(const Ranges& ranges, const Ranges& holes);

class Memory {
 public:
  explicit Memory(const Api& api) : api_(api) {}

  // False for unallocated tensors, and in the next three cases.
  bool can_read(const Tensor* root) const;
  // By a CPU backend. Asking for it crashes, and its bytes are in no known layout.
  bool is_repacked(const Tensor* root) const;
  // Across devices, by the meta backend. That aborts if it is asked for a partial sum or for a part
  // of a row, and does not tell which tensors are partial sums.
  bool is_split(const Tensor* root) const;
  // By how many bytes it reaches past the end of its buffer.
  uint64_t overhang(const Tensor* root) const;
  bool is_host(const Tensor* root) const;
  Ranges whole(const Tensor* root) const;
  // What a node has just written: for SET_ROWS only its rows.
  Ranges written_by(const Tensor* node);
  // The bytes of merged `ranges`, end to end. They are valid until the next call.
  Span read(const Tensor* root, const Ranges& ranges);
  // The reverse of `read`.
  void write(Tensor* root, const Ranges& ranges, Span bytes);

 private:
  bool add_rows(const Tensor* node, Ranges& ranges);

  const Api& api_;
  std::vector<uint8_t> packed_, fetched_;
};

inline bool is_meta(std::string_view name) { return name.substr(0, 5) == "Meta("; }

// Where a root's bytes are. Some devices count the addresses of each buffer from the same base.
using Place = std::pair<const Buffer*, const uint8_t*>;
inline Place place_of(const Tensor* root) { return {root->buffer, root->data}; }

inline const Tensor* root_of(const Tensor* tensor) {
  return tensor->view_src ? tensor->view_src : tensor;
}

}  // namespace ggnb
