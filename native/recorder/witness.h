// Notes what groups of nodes read and write when they run in one go, for `audit` to judge.
#pragma once

#include <vector>

#include "footprint.h"
#include "session.h"

namespace ggnb {

// The computing nodes between two cuts, by index.
using Group = std::vector<int>;

// What an FVAL record holds.
enum class Role : uint32_t { kLeft, kOperand, kResult, kBefore, kAfter };

// Appends an FVAL record. `bytes` are those of `ranges` in the buffer of tensor `index`.
void save_excerpt(Session& session, uint64_t evaluation, Role role, uint32_t group, int index,
                  const Ranges& ranges, Span bytes);

// Watches one run. Every method is for use within `Session::attempt`.
class Witness {
 public:
  // `strayed` are the regions of older cells that are known to change. The others are not watched,
  // because each group would have to read them all.
  Witness(Session& session, const Api& api, Table& table, Footprint& footprint, uint64_t evaluation,
          const std::vector<Group>& groups, const std::vector<Region>& strayed);

  // Call before each node of the graph is computed, and after each cut.
  void before(int index);
  void after(int index);
  // Writes what it saw to the recording.
  void keep() { spill_.release(); }

 private:
  void save_operands(int index);
  void watch_bystanders();
  bool is_overlaid(int root, int from) const;
  void save(Role role, int index, Ranges ranges, Span bytes);

  Session& session_;
  const Api& api_;
  Table& table_;
  Footprint& footprint_;
  const uint64_t evaluation_;
  const std::vector<Group>& groups_;
  const std::vector<Region>& strayed_;
  Memory memory_;
  Spill spill_;
  std::vector<int> first_use_, last_use_;  // by root
  size_t next_ = 0;                        // the group that is running, or is the next to
  // Memory that the group has no business writing, and what it held.
  std::vector<std::pair<Region, std::vector<uint8_t>>> bystanders_;
};

}  // namespace ggnb
