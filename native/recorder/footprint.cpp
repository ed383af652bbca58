#include "footprint.h"

#include <map>

#include "crc32.h"

namespace ggnb {

Ranges planned_writes(Table& table, Memory& memory, int index) {
  const Entry& entry = table[index];
  Tensor node = *entry.tensor;
  if (entry.op == "SET_ROWS") {
    // A copy of the indices is not filled yet, and computed ones may point at any row.
    const Entry& rows = table[table.behind(entry.src[1])];
    const bool given = table[rows.root].op == "NONE" && !table[rows.root].written;
    node.src[1] = given ? rows.tensor : nullptr;
  }
  return memory.written_by(&node);
}

Footprint::Footprint(const Api& api, Table& table)
    : api_(api), table_(table), memory_(api), observed_(table.size()), writes_(table.nodes()) {
  find_observed();
  std::map<int, Region> by_root;
  auto add = [&](int root, const Ranges& ranges) -> Region& {
    Region& region = by_root.try_emplace(root, Region{root, {}}).first->second;
    region.ranges.insert(region.ranges.end(), ranges.begin(), ranges.end());
    return region;
  };
  for (int i = 0; i < table.size(); ++i) {
    const Entry& entry = table[i];
    // The scheduler fills its copies anew in each run.
    const bool is_input = entry.op == "NONE" && entry.root == i && entry.original < 0;
    if (is_input && is_scratch(i)) add(i, memory_.whole(entry.tensor));
    if (!entry.computes) continue;
    writes_[i] = planned_writes(table, memory_, i);
    readable_ &= !entry.split;
    if (observed_[entry.root] || !is_scratch(entry.root)) add(entry.root, writes_[i]).writer = i;
    for (size_t slot = 0; slot < entry.src.size(); ++slot) {
      if (!entry.updates(slot)) continue;
      const int root = table[entry.src[slot]].root;
      add(root, memory_.whole(table[root].tensor));
    }
  }
  for (auto& [root, region] : by_root) {
    region.ranges = merged(std::move(region.ranges), api.ggml_nbytes(table[root].tensor));
    region.observed = observed_[root] && region.writer >= 0;
    readable_ &= memory_.can_read(table[root].tensor);
    regions_.push_back(std::move(region));
  }
  add_older_cells();
}

void Footprint::add_older_cells() {
  std::map<int, Ranges> read;  // by root
  for (int i = 0; i < table_.nodes(); ++i) {
    const Entry& node = table_[i];
    for (size_t slot = 0; node.computes && slot < node.src.size(); ++slot) {
      if (node.src[slot] < 0 || node.is_destination(slot)) continue;
      const Entry& source = table_[table_.behind(node.src[slot])];
      const Entry& root = table_[source.root];
      if (root.op == "NONE" && root.written) add_ranges(api_, source.tensor, read[source.root]);
    }
  }
  std::vector<Region> older;
  for (const Region& written : regions_) {
    if (!written.observed || is_scratch(written.root)) continue;
    const uint64_t size = api_.ggml_nbytes(table_[written.root].tensor);
    Ranges rest = without(merged(std::move(read[written.root]), size), written.ranges);
    if (!rest.empty()) older.push_back({written.root, std::move(rest), written.writer, true, true});
  }
  regions_.insert(regions_.end(), older.begin(), older.end());
}

bool Footprint::is_scratch(int root) const {
  Buffer* buffer = table_[root].tensor->buffer;
  return buffer && api_.ggml_backend_buffer_get_usage(buffer) == kComputeBuffer;
}

// Any other result may be left unwritten by a fused kernel, or be overwritten later.
void Footprint::find_observed() {
  std::vector<bool> consumed(table_.size());
  for (int i = 0; i < table_.nodes(); ++i) {
    for (int source : table_[i].src) {
      if (source >= 0 && source != i && !table_[i].skipped) consumed[table_.behind(source)] = true;
    }
  }
  for (int i = 0; i < table_.nodes(); ++i) {
    const Entry& node = table_[i];
    if (node.skipped) continue;
    const bool is_state = table_[node.root].op == "NONE" && !is_scratch(node.root);
    if (is_state || !consumed[i] || node.tensor->flags & kOutput) observed_[node.root] = true;
  }
}

Contents Footprint::contents() {
  Contents contents;
  for (const Region& region : regions_) {
    const Span bytes = read(region);
    contents.emplace_back(bytes.data, bytes.data + bytes.size);
  }
  return contents;
}

Digests Footprint::digests() {
  Digests digests(regions_.size());
  for (size_t i = 0; i < regions_.size(); ++i) {
    if (!regions_[i].observed) continue;
    const Span bytes = read(regions_[i]);
    digests[i] = crc32(bytes.data, bytes.size);
  }
  return digests;
}

void Footprint::put(const Contents& contents) {
  for (size_t i = 0; i < regions_.size(); ++i) {
    memory_.write(table_[regions_[i].root].tensor, regions_[i].ranges, contents[i]);
  }
}

}  // namespace ggnb
