// Runs a stepped evaluation again as the program asked for it, and explains any difference.
//
// A cut is harmless if the outputs and caches stay bit for bit those of the undisturbed run. Once
// the only cuts left out are those that are not, the graph is in groups that the backend fuses, and
// one run shows what each of them really reads and writes. So rounding in one group hides nothing
// in the next. A group is found by bisection, and from then on is known by its ops.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "clock.h"
#include "footprint.h"
#include "witness.h"

namespace ggnb {

// `before` sees each node and says whether to stop after it; `after` is called at each stop.
struct Stops {
  std::function<bool(Tensor*)> before;
  std::function<void(Tensor*)> after;
};

// Computes the whole graph, unseen by the program's callback, and waits. Gives ggml's status.
using Run = std::function<int(const Stops&)>;

class Rerun {
 public:
  // For use within `Session::attempt`, before any node is computed. Gives null, and records why,
  // if the evaluation cannot or need not be run again.
  static std::unique_ptr<Rerun> prepare(Session& session, const Api& api, Table& table,
                                        uint64_t evaluation);

  bool computes(const Tensor* node) const;

  // Call these in this order, around the undisturbed run. They work after recording has stopped.
  void rewind();
  void program_stopped_at(const Tensor* node, bool meddled);
  void conclude(int status, const Run& run);

 private:
  using Cuts = std::vector<int>;  // each is before the computing node of that number

  Rerun(Session& session, const Api& api, Table& table, uint64_t evaluation);

  const char* narrow(const Run& run);
  void find_unsteady(const Run& run);
  bool learn(const Run& run, const Cuts& cuts);
  bool is_harmless(const Run& run, const Cuts& cuts, Witness* witness = nullptr);
  Cuts cuts_between_known_groups();
  std::vector<Group> groups_between(const Cuts& cuts) const;
  std::vector<std::string> kernels(int first, int end) const;
  void report(const char* outcome);

  Session& session_;
  const Api& api_;
  Table& table_;
  const uint64_t evaluation_;
  Footprint footprint_;
  std::vector<int> computing_;  // the indices of the nodes that compute
  Contents start_;
  Digests stepped_, undisturbed_, latest_;
  std::vector<int> program_stops_;
  bool meddled_ = false;         // the program's callback changed a tensor, or ended the run
  bool failed_ = false;          // a run did not succeed
  std::vector<Region> strayed_;  // older cells that differ between the two runs
  std::vector<Group> groups_;
  Clock::time_point started_;
  std::optional<double> seconds_;  // of the undisturbed run
  std::set<int> unsteady_;         // the nodes that gave two results from the same inputs
  int parted_ = -1;                // the first node whose output or write differs between two runs
};

}  // namespace ggnb
