// Notices tensors that change between their making and their use.
//
// Each has a checksum, which is always verified just before a kept node reads it. To name the
// writer it has to be verified after every node, and that is done as far as a budget allows.
#pragma once

#include <set>
#include <vector>

#include "changes.h"
#include "graph.h"
#include "memory.h"

namespace ggnb {

// What a process has learnt. Faults recur, so the next one's writer is worth more effort.
struct Suspicion {
  std::set<Place> victims;
  bool is_first_evaluation = true;
};

class LiveTensors {
 public:
  // The graph's inputs must have been set.
  LiveTensors(const Api& api, Table& table, Suspicion& suspicion, bool warmup,
              ChangeHandler handler);

  // These `bytes` have been saved as those of `ranges`.
  void watch(int root, const Ranges& ranges, Span bytes);
  // Node `index` is to run.
  void before(int index);
  // It has run, or the program has edited its result. These `bytes` of its root have been saved.
  void wrote(int index, const Ranges& ranges, Span bytes);
  void verify_after(int index);
  // The program's callback has had its turn since the last node, and may have edited any tensor.
  void after_callback(bool is_stopped);

  bool is_needed_after(int root, int index) const {
    return !uses_[root].empty() && uses_[root].back() > index;
  }

 private:
  struct Part {
    int root;
    Ranges ranges;
    uint64_t size;
    uint32_t digest;
    int intact_at;  // the last node after which it was verified
    bool fixed;     // of a root that nodes write to: what they are to leave alone
    bool is_cache;  // or a weight
    int next_use = -1;
    bool doubtful = false;  // the program's callback has run since
  };

  // Whether the program goes on with this root after the evaluation.
  bool outlives(int root) const;
  bool is_due(Part& part, int next_stop);
  void verify_within_budget(int index);
  void verify(Part& part, Author author);

  const Api& api_;
  Table& table_;
  Suspicion& suspicion_;
  const bool is_first_evaluation_;
  ChangeHandler handler_;
  Memory memory_;
  std::vector<std::vector<int>> uses_;  // by root: the nodes before which it must be intact
  std::vector<Ranges> planned_;         // by root: what nodes may write to it in place
  std::vector<Part> parts_;
  int done_ = -1;  // the last node that has run
};

}  // namespace ggnb
