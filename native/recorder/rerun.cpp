#include "rerun.h"

#include <algorithm>
#include <map>
#include <set>

#include "crc32.h"

namespace ggnb {
namespace {

// Backends fuse about a dozen patterns, of up to about ten nodes. A search costs a dozen runs.
constexpr int kLongestGroup = 32;
constexpr size_t kMostPatterns = 64;
constexpr int kMostFailedSearches = 4;
// A race that shows in half of all runs is missed once in 2^5.
constexpr int kSteadinessRuns = 6, kMostRacesFollowed = 4;

// What this process has learnt. For use within `Session::attempt`.
struct Learnt {
  std::set<std::vector<std::string>> patterns;
  int failed_searches = 0, races_followed = 0;
};

Learnt& learnt() {
  static Learnt* learnt = new Learnt;  // never destroyed, like the session
  return *learnt;
}

// These call the program's own code, which may do anything.
bool is_custom(std::string_view op) { return op == "CUSTOM" || op.substr(0, 4) == "MAP_"; }

}  // namespace

Rerun::Rerun(Session& session, const Api& api, Table& table, uint64_t evaluation)
    : session_(session), api_(api), table_(table), evaluation_(evaluation), footprint_(api, table) {
  for (int i = 0; i < table.nodes(); ++i) {
    if (table[i].computes) computing_.push_back(i);
  }
}

std::unique_ptr<Rerun> Rerun::prepare(Session& session, const Api& api, Table& table,
                                      uint64_t evaluation) {
  std::unique_ptr<Rerun> rerun(new Rerun(session, api, table, evaluation));
  const std::vector<int>& nodes = rerun->computing_;
  if (nodes.size() < 2) {
    rerun->report("same");
  } else if (std::any_of(nodes.begin(), nodes.end(),
                         [&](int index) { return is_custom(table[index].op); })) {
    rerun->report("custom op");
  } else if (!rerun->footprint_.readable()) {
    rerun->report("unreadable");
  } else {
    rerun->start_ = rerun->footprint_.contents();
    return rerun;
  }
  return nullptr;
}

bool Rerun::computes(const Tensor* node) const {
  const int index = table_.find(node);
  return index >= 0 && table_[index].computes;
}

void Rerun::rewind() {
  stepped_ = footprint_.digests();
  footprint_.put(start_);
  report("unfinished");
  started_ = Clock::now();
}

void Rerun::program_stopped_at(const Tensor* node, bool meddled) {
  if (const int index = table_.find(node); index >= 0) program_stops_.push_back(index);
  meddled_ |= meddled;
}

void Rerun::conclude(int status, const Run& run) {
  if (status != 0) return;
  seconds_ = seconds_since(started_);
  undisturbed_ = footprint_.digests();
  if (undisturbed_ == stepped_) return report("same");
  Contents result;
  const bool saved = session_.attempt(api_, [&] {
    result = footprint_.contents();
    for (size_t i = 0; i < result.size(); ++i) {
      const Region& region = footprint_.regions()[i];
      if (undisturbed_[i] == stepped_[i]) continue;
      save_excerpt(session_, evaluation_, Role::kLeft, 0, region.writer, region.ranges, result[i]);
      if (region.older) strayed_.push_back(region);
    }
  });
  if (!saved) return;
  if (meddled_) return report("callback");
  const char* outcome = narrow(run);
  const Digests other = latest_ == undisturbed_ ? stepped_ : latest_;
  for (size_t i = 0; i < other.size(); ++i) {
    const int writer = footprint_.regions()[i].writer;
    if (other[i] != undisturbed_[i] && (parted_ < 0 || writer < parted_)) parted_ = writer;
  }
  if (std::string_view(outcome) == "race" || std::string_view(outcome) == "unrepeatable") {
    find_unsteady(run);
  }
  // Programs also read results that are not marked as outputs, where the allocator spares them.
  if (latest_ != undisturbed_) is_harmless(run, {});
  footprint_.put(result);
  if (!failed_) report(outcome);
}

const char* Rerun::narrow(const Run& run) {
  for (bool repeats = false;; repeats = true) {
    const Cuts cuts = cuts_between_known_groups();
    std::vector<Group> groups = groups_between(cuts);
    Witness witness(session_, api_, table_, footprint_, evaluation_, groups, strayed_);
    const bool explained = is_harmless(run, cuts, &witness);
    if (explained && groups.empty()) return "unrepeatable";  // two stepped runs differ
    if (!explained && !repeats && !is_harmless(run, {})) {
      return program_stops_.empty() ? "race" : "callback";
    }
    if (!explained && learn(run, cuts)) continue;
    session_.attempt(api_, [&] { witness.keep(); });
    groups_ = std::move(groups);
    return explained ? "narrowed" : "unexplained";
  }
}

// Steps a few times more. What follows an unsteady node has other inputs, and so is not blamed.
void Rerun::find_unsteady(const Run& run) {
  bool allowed = false;
  session_.attempt(api_, [&] { allowed = learnt().races_followed++ < kMostRacesFollowed; });
  Memory memory(api_);
  std::map<std::pair<int, uint32_t>, uint32_t> results;  // by node and the digest of its inputs
  for (int round = 0; allowed && !failed_ && round < kSteadinessRuns; ++round) {
    std::vector<uint32_t> digests(table_.size());  // by root, of all that has been written to it
    auto after = [&](Tensor* tensor) {
      if (!computes(tensor) || !memory.can_read(root_of(tensor))) return;
      const int index = table_.find(tensor);
      const Entry& node = table_[index];
      uint32_t inputs = digests[node.root];
      for (int source : node.src) {
        if (source >= 0) inputs = crc32(&digests[table_[table_.behind(source)].root], 4, inputs);
      }
      const Span bytes = memory.read(root_of(tensor), memory.written_by(tensor));
      const uint32_t result = digests[node.root] =
          crc32(bytes.data, bytes.size, digests[node.root]);
      if (results.try_emplace({index, inputs}, result).first->second != result) {
        unsteady_.insert(index);
      }
    };
    footprint_.put(start_);
    failed_ = run({[&](Tensor* node) { return computes(node); }, after}) != 0;
    latest_.clear();
  }
}

// Finds the last group that `cuts` break. With none of them, the run is the undisturbed one.
bool Rerun::learn(const Run& run, const Cuts& cuts) {
  bool allowed = false;
  session_.attempt(api_, [&] {
    allowed =
        learnt().patterns.size() < kMostPatterns && learnt().failed_searches < kMostFailedSearches;
  });
  if (!allowed || cuts.empty()) return false;
  auto from = [&](size_t first) { return Cuts(cuts.begin() + first, cuts.end()); };
  size_t harmful = 0, harmless = cuts.size();
  while (harmless - harmful > 1) {
    const size_t middle = (harmful + harmless) / 2;
    (is_harmless(run, from(middle)) ? harmless : harmful) = middle;
  }
  const int end = harmless < cuts.size() ? cuts[harmless] : computing_.size();
  int first = 0;
  for (size_t earlier = harmful; earlier-- > 0;) {
    Cuts tried = from(harmless);
    tried.push_back(cuts[earlier]);
    if (end - cuts[earlier] <= kLongestGroup && !is_harmless(run, tried)) continue;
    first = cuts[earlier];
    break;
  }
  bool found = false;
  session_.attempt(api_, [&] {
    if (!failed_ && end - first <= kLongestGroup) {
      found = learnt().patterns.insert(kernels(first, end)).second;
    }
    if (!found) ++learnt().failed_searches;
  });
  return found;
}

// A cut comes after the views that follow a node, because a fused pattern may end with them.
bool Rerun::is_harmless(const Run& run, const Cuts& cuts, Witness* witness) {
  if (failed_) return false;
  std::vector<bool> stops(table_.nodes());
  for (int index : program_stops_) stops[index] = true;
  for (int cut : cuts) stops[computing_[cut] - 1] = true;
  if (witness) stops.back() = true;
  auto before = [&](Tensor* node) {
    const int index = table_.find(node);
    if (index < 0) return false;
    if (witness) session_.attempt(api_, [&] { witness->before(index); });
    return static_cast<bool>(stops[index]);
  };
  auto after = [&](Tensor* node) {
    if (witness) session_.attempt(api_, [&] { witness->after(table_.find(node)); });
  };
  footprint_.put(start_);
  failed_ = run({before, after}) != 0;
  latest_ = footprint_.digests();
  return !failed_ && latest_ == undisturbed_;
}

// What tells one pattern from another: the backend and the op of each of these computing nodes.
std::vector<std::string> Rerun::kernels(int first, int end) const {
  std::vector<std::string> names;
  for (int i = first; i < end; ++i) {
    const Entry& node = table_[computing_[i]];
    names.push_back(std::string(node.backend ? node.backend : "") + ' ' + std::string(node.op));
  }
  return names;
}

Rerun::Cuts Rerun::cuts_between_known_groups() {
  const std::vector<std::string> all = kernels(0, computing_.size());
  std::vector<bool> inside(all.size());
  session_.attempt(api_, [&] {
    for (const std::vector<std::string>& pattern : learnt().patterns) {
      for (size_t first = 0; first + pattern.size() <= all.size(); ++first) {
        if (!std::equal(pattern.begin(), pattern.end(), all.begin() + first)) continue;
        std::fill_n(inside.begin() + first + 1, pattern.size() - 1, true);
      }
    }
  });
  Cuts cuts;
  for (size_t i = 1; i < inside.size(); ++i) {
    if (!inside[i]) cuts.push_back(i);
  }
  return cuts;
}

std::vector<Group> Rerun::groups_between(const Cuts& cuts) const {
  std::vector<Group> groups;
  for (size_t i = 0; i <= cuts.size(); ++i) {
    const auto first = computing_.begin() + (i ? cuts[i - 1] : 0);
    const auto end = i < cuts.size() ? computing_.begin() + cuts[i] : computing_.end();
    if (end - first > 1) groups.emplace_back(first, end);
  }
  return groups;
}

void Rerun::report(const char* outcome) {
  session_.attempt(api_, [&] {
    Json json;
    json.open('{').field("outcome", outcome);
    if (parted_ >= 0) json.field("parted", parted_);
    if (seconds_) json.field("nanoseconds", static_cast<uint64_t>(*seconds_ * 1e9));
    if (!unsteady_.empty()) json.list("unsteady", unsteady_);
    json.key("groups").open('[');
    for (const Group& group : groups_) {
      json.open('[');
      for (int index : group) json.value(index);
      json.close(']');
    }
    session_.file.append("FUSE", {json.close(']').close('}').text()}, evaluation_);
  });
}

}  // namespace ggnb
