// The memory that an evaluation may write and that must be as before for it to run again.
#pragma once

#include <vector>

#include "graph.h"
#include "memory.h"

namespace ggnb {

// Bytes of one root.
struct Region {
  int root;
  Ranges ranges;
  int writer = -1;        // the last node that writes there; -1 for an input
  bool observed = false;  // an output, a cache or a state: the program goes on with it
  bool older = false;     // the cells of a cache that are only read, unless a write strays
};

using Contents = std::vector<std::vector<uint8_t>>;  // by region
using Digests = std::vector<uint32_t>;               // by region; 0 unless it is observed

// What node `index` may write, as far as the graph's inputs tell.
Ranges planned_writes(Table& table, Memory& memory, int index);

class Footprint {
 public:
  // The graph's inputs must have been set, and no node computed.
  Footprint(const Api& api, Table& table);

  const std::vector<Region>& regions() const { return regions_; }
  bool readable() const { return readable_; }
  bool observed(int root) const { return observed_[root]; }
  // Whether the allocator may lend this root's memory to other tensors.
  bool is_scratch(int root) const;
  const Ranges& written_by(int index) const { return writes_[index]; }

  Span read(const Region& region) {
    return memory_.read(table_[region.root].tensor, region.ranges);
  }
  Contents contents();
  Digests digests();
  void put(const Contents& contents);

 private:
  void find_observed();
  void add_older_cells();

  const Api& api_;
  Table& table_;
  Memory memory_;
  std::vector<bool> observed_;
  std::vector<Ranges> writes_;
  std::vector<Region> regions_;
  bool readable_ = true;
};

}  // namespace ggnb
