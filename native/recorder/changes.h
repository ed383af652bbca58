// A tensor's memory has changed, though no node was to write there.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "graph.h"
#include "memory.h"

namespace ggnb {

enum class Author { kNode, kProgram, kEither };

struct Change {
  int root;
  Ranges ranges;    // which hold the change, among other bytes
  int first, last;  // it came about while these nodes ran
  Author author;
  bool stays = false;     // no later node writes over it
  bool outlives = false;  // the program goes on with the root after the evaluation
};

// Is given the bytes that the ranges now hold.
using ChangeHandler = std::function<void(const Change&, Span)>;

// The tensor whose values the root should have had: the last node to write there, or itself.
int victim_of(Table& table, const Change& change);
// The payload of a CHNG record.
std::string describe(Table& table, const Change& change);

// Notices weights that the program changes while the graph runs, as a cache of experts does.
class WeightEdits {
 public:
  WeightEdits(const Api& api, Table& table, Weights& weights, ChangeHandler handler);
  WeightEdits(const WeightEdits&) = delete;
  ~WeightEdits() { weights_.listeners.erase(this); }

  // Its values have been saved, or are in its file. Only a sample can show a direct write.
  void watch(int root, bool sampled);
  // Call before node `index` runs, and after the scheduler's copies for it.
  void before(int index);

 private:
  struct Watched {
    Ranges written;  // since it was last saved
    std::optional<uint32_t> sample;
  };

  const Api& api_;
  Table& table_;
  Weights& weights_;
  ChangeHandler handler_;
  Memory memory_;
  std::map<int, Watched> watched_;  // by root
};

}  // namespace ggnb
