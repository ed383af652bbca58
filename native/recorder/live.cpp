#include "live.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "crc32.h"
#include "footprint.h"

namespace ggnb {
namespace {

// Bytes that may be verified after one node, besides those that the next one reads.
struct Budget {
  uint64_t host, device;
  bool covers_caches;
};
constexpr Budget kUsual = {1 << 17, 0, false};
constexpr Budget kFirstEvaluation = {1 << 20, 1 << 18, true};
constexpr Budget kAfterAFault = {1 << 25, 1 << 23, true};
constexpr uint64_t kPerByteWritten = 4;      // a checksum is that much cheaper than saving
constexpr uint64_t kTransferCost = 1 << 15;  // the fixed cost of reading from a device, in bytes

uint64_t size_of(const Ranges& ranges) {
  uint64_t size = 0;
  for (const Range& range : ranges) size += range.length;
  return size;
}

// The checksum of `some` of `all` the ranges, whose bytes lie end to end.
uint32_t digest_of(const Ranges& some, const Ranges& all, Span bytes) {
  uint32_t digest = 0;
  auto within = all.begin();
  const uint8_t* next = bytes.data;
  for (const Range& range : some) {
    while (range.start >= within->start + within->length) next += within++->length;
    digest = crc32(next + (range.start - within->start), range.length, digest);
  }
  return digest;
}

}  // namespace

LiveTensors::LiveTensors(const Api& api, Table& table, Suspicion& suspicion, bool warmup,
                         ChangeHandler handler)
    : api_(api),
      table_(table),
      suspicion_(suspicion),
      is_first_evaluation_(!warmup && std::exchange(suspicion.is_first_evaluation, false)),
      handler_(std::move(handler)),
      memory_(api),
      uses_(table.size()),
      planned_(table.size()) {
  for (int i = 0; i < table.nodes(); ++i) {
    const Entry& node = table[i];
    if (!node.computes) continue;
    for (size_t slot = 0; slot < node.src.size(); ++slot) {
      if (node.src[slot] < 0 || node.src[slot] == i || node.is_destination(slot)) continue;
      const Entry& source = table[node.src[slot]];
      uses_[source.root].push_back(i);
      if (source.original >= 0) uses_[table[source.original].root].push_back(source.filled_at);
    }
    if (node.root == i) continue;
    const Ranges writes = planned_writes(table, memory_, i);
    planned_[node.root].insert(planned_[node.root].end(), writes.begin(), writes.end());
  }
  for (int root = 0; root < table.size(); ++root) {
    if (outlives(root)) uses_[root].push_back(table.nodes());
    std::sort(uses_[root].begin(), uses_[root].end());
    planned_[root] = merged(std::move(planned_[root]), UINT64_MAX);
  }
}

bool LiveTensors::outlives(int root) const {
  const Entry& entry = table_[root];
  if (entry.root != root || entry.original >= 0) return false;
  return entry.tensor->flags & kOutput ||
         (entry.op == "NONE" && usage(api_, entry.tensor) != kComputeBuffer);
}

void LiveTensors::watch(int root, const Ranges& ranges, Span bytes) {
  if (!is_needed_after(root, done_)) return;
  const bool is_cache = table_[root].weight || (table_[root].op == "NONE" && table_[root].written);
  auto add = [&](Ranges some, bool fixed) {
    const uint64_t size = size_of(some);
    const uint32_t digest = digest_of(some, ranges, bytes);
    if (size) parts_.push_back({root, std::move(some), size, digest, done_, fixed, is_cache});
  };
  if (!table_[root].written) return add(ranges, false);
  const Ranges fixed = without(ranges, planned_[root]);
  add(without(ranges, fixed), false);
  add(fixed, true);
}

void LiveTensors::before(int index) {
  const Entry& node = table_[index];
  auto is_written = [&](const Part& part) {
    for (size_t slot = 0; slot < node.src.size(); ++slot) {
      if (node.updates(slot) && table_[node.src[slot]].root == part.root) return true;
    }
    // Where it stops, `wrote` learns exactly what was written.
    return part.root == node.root && !node.kept;
  };
  parts_.erase(std::remove_if(parts_.begin(), parts_.end(), is_written), parts_.end());
}

void LiveTensors::wrote(int index, const Ranges& written, Span bytes) {
  done_ = std::max(done_, index);
  for (Part& part : parts_) {
    if (part.root != table_[index].root) continue;
    // The checksum of the rest cannot be told from that of the whole.
    if (size_of(without(part.ranges, written)) != part.size) part.size = 0;
  }
  auto is_over = [&](const Part& part) { return !part.size || !is_needed_after(part.root, done_); };
  parts_.erase(std::remove_if(parts_.begin(), parts_.end(), is_over), parts_.end());
  watch(table_[index].root, written, bytes);
}

void LiveTensors::verify_after(int index) {
  if (index < done_) return;
  int next_stop = index + 1;
  while (next_stop < table_.nodes() && !table_[next_stop].kept) ++next_stop;
  for (Part& part : parts_) {
    if (part.intact_at < done_ && is_due(part, next_stop)) verify(part, Author::kNode);
  }
  verify_within_budget(index);
}

bool LiveTensors::is_due(Part& part, int next_stop) {
  const std::set<Place>& victims = suspicion_.victims;
  if (!victims.empty() && victims.count(place_of(table_[part.root].tensor))) return true;
  if (part.next_use < next_stop) {
    const std::vector<int>& uses = uses_[part.root];
    const auto next = std::lower_bound(uses.begin(), uses.end(), next_stop);
    part.next_use = next == uses.end() ? INT_MAX : *next;
  }
  if (part.next_use != next_stop) return false;
  // At the end, a device's caches would be read once more in every evaluation.
  return next_stop < table_.nodes() || is_first_evaluation_ ||
         memory_.is_host(table_[part.root].tensor);
}

// A kernel that strays is likeliest to do so into a source, or just beyond its destination.
void LiveTensors::verify_within_budget(int index) {
  const Entry& node = table_[index];
  const Tensor* target = root_of(node.tensor);
  const bool on_host = memory_.is_host(target);
  const Budget& budget = !suspicion_.victims.empty() ? kAfterAFault
                         : is_first_evaluation_      ? kFirstEvaluation
                                                     : kUsual;
  uint64_t left = on_host ? budget.host : budget.device;
  if (on_host && node.root == index) left += kPerByteWritten * api_.ggml_nbytes(target);
  uint64_t in_caches = 0;  // a part of them would be the same part each time
  for (const Part& part : parts_) in_caches += part.is_cache ? part.size : 0;
  const bool covers_caches = budget.covers_caches && in_caches <= left;
  std::vector<std::tuple<bool, uint64_t, size_t>> order;  // is a cache, distance, part
  for (size_t i = 0; left && i < parts_.size(); ++i) {
    const Entry& root = table_[parts_[i].root];
    const bool is_cache = parts_[i].is_cache;
    if (parts_[i].intact_at == done_ || (is_cache && !covers_caches)) continue;
    if (memory_.is_host(root.tensor) != on_host) continue;
    const bool is_source = std::any_of(node.src.begin(), node.src.end(), [&](int source) {
      return source >= 0 && table_[source].root == parts_[i].root;
    });
    const auto [low, high] = std::minmax(root.tensor->data, target->data);
    order.emplace_back(is_cache, is_source ? 0 : high - low, i);
  }
  std::sort(order.begin(), order.end());
  for (const auto& [is_cache, distance, i] : order) {
    const uint64_t cost = std::max(parts_[i].size, on_host ? 0 : kTransferCost);
    if (cost > left) continue;
    left -= cost;
    verify(parts_[i], Author::kNode);
  }
}

void LiveTensors::after_callback(bool is_stopped) {
  for (Part& part : parts_) {
    if (is_stopped && part.intact_at == done_) {
      verify(part, Author::kProgram);
    } else {
      part.doubtful = true;
    }
  }
}

void LiveTensors::verify(Part& part, Author author) {
  const Tensor* root = table_[part.root].tensor;
  const Span bytes = memory_.read(root, part.ranges);
  if (const uint32_t digest = crc32(bytes.data, bytes.size); digest != part.digest) {
    part.digest = digest;
    if (author == Author::kNode) suspicion_.victims.insert(place_of(root));
    if (part.doubtful) author = Author::kEither;
    handler_({part.root, part.ranges, part.intact_at + 1, done_, author, part.fixed,
              outlives(part.root)},
             bytes);
  }
  part.intact_at = done_;
  part.doubtful = false;
}

}  // namespace ggnb
