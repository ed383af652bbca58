// One of ggml's graphs as a table: its nodes in order, then its leaves.
#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "ggml.h"
#include "json.h"
#include "origins.h"
#include "weights.h"

namespace ggnb {

// From each copy that a scheduler made for another backend to the tensor it copies.
using Copies = std::unordered_map<const Tensor*, Tensor*>;
// Gives null for the CPU's own interface, and nothing for a node that no backend has.
using BackendOf = std::function<std::optional<Backend*>(Tensor* node)>;

struct Entry {
  Tensor* tensor;
  std::string_view op = "NONE";
  std::vector<int> src = {};      // by slot; -1 for an empty one
  int root = -1;                  // whose memory it is in: its `view_src`, or itself
  int original = -1;              // of a scheduler's copy
  int buffer = -1;                // its number in this graph, once it is allocated
  int filled_at = -1;             // of a copy: the first node that runs after it is made
  const char* backend = nullptr;  // of a node
  Backend* runner = nullptr;      // that backend itself, unless it is the CPU's own interface
  bool skipped = false;           // ggml was told not to compute it
  bool computes = false;          // neither a leaf, a view nor skipped
  bool written = false;           // a root that some node writes to in place
  bool kept = false;              // a node that computes, and whose result is wanted
  bool split = false;             // across devices: it cannot be read, nor may ggml stop after it
  bool left_out = false;  // a weight that no kept node needs, and that would have to be fetched
  bool weight = false;
  bool constant = false;  // a weight that stays as it is from one evaluation to the next
  std::optional<Reference> reference = {};

  // Whether the source in `slot` only says where the result goes.
  bool is_destination(size_t slot) const {
    return (op == "CPY" && slot == 1) || (op == "SET_ROWS" && slot == 2);
  }
  // AdamW updates its two moments, though the graph shows only the write to the weight.
  bool updates(size_t slot) const { return op == "OPT_STEP_ADAMW" && (slot == 2 || slot == 3); }
};

class Table {
 public:
  Table(const Api& api, Graph* graph, const Copies& copies, const BackendOf& backend_of);

  Entry& operator[](int index) { return entries_[index]; }
  int size() const { return static_cast<int>(entries_.size()); }
  int nodes() const { return nodes_; }
  bool has_copies() const { return has_copies_; }
  // The index of `tensor`, or -1.
  int find(const Tensor* tensor) const;
  // The tensor itself, or the original if it is a copy.
  int behind(int index) const;
  // For each buffer, the lowest address of a tensor in it. The graph has addresses from there.
  std::vector<uintptr_t> bases() const;
  // The payload of its GRPH record. References count in `models`.
  std::string describe(const Options& options, Weights& weights, Origins& origins,
                       const std::vector<size_t>& models) const;

 private:
  int add(Tensor* tensor, const Copies& copies);
  void find_fills();
  void find_buffers();
  void describe(int index, const std::vector<size_t>& models, Json& json) const;

  const Api& api_;
  int nodes_;
  bool has_copies_ = false;
  std::vector<Entry> entries_;
  std::unordered_map<const Tensor*, int> indices_;
  std::vector<std::pair<int, int>> gradients_;
  std::vector<std::pair<Buffer*, uintptr_t>> buffers_;  // each with its base
};

// What the buffer of `tensor` is for: a `Usage`, or 0.
int usage(const Api& api, const Tensor* tensor);

// Sets `kept` as the options ask.
void select(Table& table, const Options& options);

}  // namespace ggnb
