#include "changes.h"

#include <set>
#include <utility>

namespace ggnb {

int victim_of(Table& table, const Change& change) {
  for (int i = change.last; i >= 0; --i) {
    if (table[i].computes && table[i].root == change.root) return i;
  }
  return change.root;
}

std::string describe(Table& table, const Change& change) {
  constexpr const char* kAuthors[] = {"node", "program", "either"};
  Json json;
  json.open('{').field("by", kAuthors[static_cast<int>(change.author)]);
  json.field("outlives", change.outlives).key("suspects").open('[');
  for (int i = change.first; i <= change.last; ++i) {
    if (table[i].computes) json.value(i);
  }
  json.close(']').key("readers").open('[');
  for (int i = change.last + 1; i < table.nodes(); ++i) {
    const Entry& node = table[i];
    if (!node.computes) continue;
    for (size_t slot = 0; slot < node.src.size(); ++slot) {
      if (node.src[slot] < 0 || node.src[slot] == i || node.is_destination(slot)) continue;
      const Entry& source = table[node.src[slot]];
      // An edit to a weight is noticed only after the copy that it was made for.
      const bool is_copied = source.original >= 0 && table[source.original].root == change.root &&
                             (source.filled_at > change.last || table[change.root].weight);
      if (source.root == change.root || is_copied) json.open('[').value(i).value(slot).close(']');
    }
    if (node.root == change.root && !change.stays) break;
  }
  return json.close(']').close('}').text();
}

WeightEdits::WeightEdits(const Api& api, Table& table, Weights& weights, ChangeHandler handler)
    : api_(api), table_(table), weights_(weights), handler_(std::move(handler)), memory_(api) {
  weights.listeners[this] = [this](const Tensor* root, Range range) {
    const auto found = watched_.find(table_.find(root));
    if (found != watched_.end()) found->second.written.push_back(range);
  };
}

void WeightEdits::watch(int root, bool sampled) {
  Watched& watched = watched_[root];
  if (sampled) watched.sample = sample_of(memory_, table_[root].tensor);
}

void WeightEdits::before(int index) {
  for (int source : table_[index].src) {
    const auto found = watched_.find(source < 0 ? -1 : table_[table_.behind(source)].root);
    if (found == watched_.end()) continue;
    auto& [root, watched] = *found;
    const Tensor* weight = table_[root].tensor;
    if (!watched.written.empty()) {
      std::set<Backend*> runners;  // any of them may still be writing
      for (int i = 0; i < table_.nodes(); ++i) runners.insert(table_[i].runner);
      for (Backend* runner : runners) runner ? api_.ggml_backend_synchronize(runner) : void();
    }
    if (watched.sample) {
      const uint32_t sample = sample_of(memory_, weight);
      if (sample != std::exchange(*watched.sample, sample) && watched.written.empty()) {
        watched.written = memory_.whole(weight);
      }
    }
    const Ranges ranges = merged(std::exchange(watched.written, {}), api_.ggml_nbytes(weight));
    if (ranges.empty()) continue;
    handler_({root, ranges, index, index - 1, Author::kProgram}, memory_.read(weight, ranges));
  }
}

}  // namespace ggnb
