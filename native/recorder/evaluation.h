// Records one evaluation of one graph. Every method is for use within `Session::attempt`.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "clock.h"
#include "graph.h"
#include "live.h"
#include "memory.h"
#include "session.h"
#include "stats.h"
#include "values.h"

namespace ggnb {

class Evaluation {
 public:
  // Writes the graph and its leaves. `table`'s tensors must have been allocated.
  Evaluation(Session& session, const Api& api, Table table, uint64_t ordinal, bool warmup);

  // ggml spent this long between two callbacks, in which a scheduler makes its copies.
  void waited(double seconds) { waited_ += seconds; }
  // Call before `node` is computed. Says whether `after` must be called before the next is.
  bool before(const Tensor* node);
  void after(const Tensor* node);
  // The program's own callback may change a tensor. If its digest shows that, call `changed`.
  uint32_t digest(const Tensor* node);
  void changed(const Tensor* node);
  // That callback has had its turn.
  void after_callback();
  void finish(int status);

  Table& table() { return table_; }
  uint64_t record() const { return record_; }

 private:
  struct State {
    Ranges read;               // of a leaf: the parts that nodes read
    bool used = false;         // a leaf that a node needs, and that is yet to be saved
    bool overwritten = false;  // a leaf that is replaced whole before anything reads it
    bool watched = false;      // a copy that has had its first use
    bool has_neg_inf = false;  // by root
  };

  std::vector<size_t> find_weights();
  void find_uses();
  void save_leaf(int index);
  void watch_weight(int index);
  void save_constant(int index);
  void save_change(const Change& change, Span bytes);
  void watch_copies(int index);
  void save_node(int index, double seconds);
  void save(int index, const Ranges& ranges, Span bytes);
  void watch(int index, Span bytes, double seconds);
  void time_copies(int index);
  bool may_have_neg_inf(int index);
  int maker_of(const Tensor* node);

  Session& session_;
  const Api& api_;
  Table table_;
  Memory memory_;
  std::vector<State> states_;
  uint64_t record_ = 0;
  const bool watching_;  // the flight recorder: statistics for every tensor
  bool holding_;         // values go to `spill_`, in case a NaN is to come
  bool keeping_;         // values go to the file
  Spill spill_;
  std::optional<LiveTensors> live_;  // these two only if values may be kept
  std::optional<WeightEdits> edits_;
  int running_ = 0;  // how many nodes have been started since the last stop
  Clock::time_point started_;
  double waited_ = 0;              // since the last stop
  std::multimap<int, int> fills_;  // the copies that are made before each node
};

}  // namespace ggnb
