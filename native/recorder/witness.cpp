#include "witness.h"

#include <algorithm>
#include <climits>
#include <cstring>

namespace ggnb {

void save_excerpt(Session& session, uint64_t evaluation, Role role, uint32_t group, int index,
                  const Ranges& ranges, Span bytes) {
  const uint32_t fields[] = {static_cast<uint32_t>(role), group};
  const std::vector<Piece> pieces = session.values.save(ranges, bytes);
  session.file.append("FVAL", {{fields, sizeof fields}, pieces}, evaluation, index);
}

Witness::Witness(Session& session, const Api& api, Table& table, Footprint& footprint,
                 uint64_t evaluation, const std::vector<Group>& groups,
                 const std::vector<Region>& strayed)
    : session_(session),
      api_(api),
      table_(table),
      footprint_(footprint),
      evaluation_(evaluation),
      groups_(groups),
      strayed_(strayed),
      memory_(api),
      spill_(session.options),
      first_use_(table.size(), INT_MAX),
      last_use_(table.size(), -1) {
  auto use = [&](int index, int node) {
    const int root = table[index].root;
    first_use_[root] = std::min(first_use_[root], node);
    last_use_[root] = footprint.observed(root) ? INT_MAX : node;
  };
  for (int i = 0; i < table.nodes(); ++i) {
    if (!table[i].computes) continue;
    use(i, i);
    for (int source : table[i].src) {
      if (source < 0) continue;
      use(source, i);
      use(table.behind(source), i);
    }
  }
}

void Witness::before(int index) {
  if (next_ == groups_.size() || index < groups_[next_].front() || !table_[index].computes) return;
  if (index == groups_[next_].front()) watch_bystanders();
  save_operands(index);
}

// Only when its node is next is a scheduler's copy sure to be filled.
void Witness::save_operands(int index) {
  const Entry& node = table_[index];
  for (size_t slot = 0; slot < node.src.size(); ++slot) {
    if (node.src[slot] < 0 || node.is_destination(slot)) continue;
    const Entry& source = table_[node.src[slot]];
    const Entry& root = table_[source.root];
    const Entry& original = table_[table_[table_.behind(node.src[slot])].root];
    const bool made_here = root.computes && source.root >= groups_[next_].front();
    if (made_here || (original.weight && !original.written)) continue;
    if (!memory_.can_read(root.tensor)) continue;
    Ranges ranges;
    add_ranges(api_, source.tensor, ranges);
    ranges = merged(std::move(ranges), api_.ggml_nbytes(root.tensor));
    save(Role::kOperand, source.root, ranges, memory_.read(root.tensor, ranges));
  }
}

// These are what later nodes will read, and the caches.
void Witness::watch_bystanders() {
  const Group& group = groups_[next_];
  auto watch = [&](const Region& region) {
    const Tensor* root = table_[region.root].tensor;
    if (!memory_.can_read(root)) return;
    if (!region.older && is_overlaid(region.root, group.front())) return;
    const Span bytes = memory_.read(root, region.ranges);
    bystanders_.emplace_back(region, std::vector<uint8_t>(bytes.data, bytes.data + bytes.size));
  };
  auto is_cache = [&](int root) { return table_[root].op == "NONE" && table_[root].written; };
  for (const Region& region : footprint_.regions()) {
    if (is_cache(region.root) && region.observed && !region.older) watch(region);
  }
  for (const Region& region : strayed_) watch(region);
  for (int root = 0; root < table_.size(); ++root) {
    const Entry& entry = table_[root];
    if (last_use_[root] <= group.back() || is_cache(root)) continue;
    if (table_[table_[table_.behind(root)].root].weight) continue;
    const bool is_input = entry.op == "NONE" && entry.original < 0;
    if (is_input || first_use_[root] < group.front()) watch({root, memory_.whole(entry.tensor)});
  }
}

// Whether a node of the group, from index `from` on, has its result in this root's memory.
bool Witness::is_overlaid(int root, int from) const {
  const Tensor* own = table_[root].tensor;
  return std::any_of(groups_[next_].begin(), groups_[next_].end(), [&](int index) {
    const Tensor* other = root_of(table_[index].tensor);
    return index >= from && other->buffer == own->buffer &&
           other->data < own->data + api_.ggml_nbytes(own) &&
           own->data < other->data + api_.ggml_nbytes(other);
  });
}

void Witness::after(int index) {
  if (next_ == groups_.size() || index < groups_[next_].back()) return;
  const Group& group = groups_[next_];
  for (int node : group) {
    const int root = table_[node].root;
    if (last_use_[root] <= group.back() || is_overlaid(root, node + 1)) continue;
    if (!memory_.can_read(table_[root].tensor)) continue;
    const Ranges& ranges = footprint_.written_by(node);
    save(Role::kResult, node, ranges, memory_.read(table_[root].tensor, ranges));
  }
  for (const auto& [region, held] : bystanders_) {
    const Span bytes = memory_.read(table_[region.root].tensor, region.ranges);
    if (held.empty() || std::memcmp(bytes.data, held.data(), held.size()) == 0) continue;
    save(Role::kBefore, region.root, region.ranges, held);
    save(Role::kAfter, region.root, region.ranges, bytes);
  }
  bystanders_.clear();
  ++next_;
}

// To a reader, a scheduler's copy is a view of the original's buffer.
void Witness::save(Role role, int index, Ranges ranges, Span bytes) {
  if (table_[index].original >= 0) {
    const Entry& original = table_[table_[index].original];
    const uint64_t offset = original.tensor->view_src ? original.tensor->view_offs : 0;
    for (Range& range : ranges) range.start += offset;
    index = original.root;
  }
  spill_.add(bytes, [this, role, group = next_, index, ranges](Span bytes) {
    save_excerpt(session_, evaluation_, role, group, index, ranges, bytes);
  });
}

}  // namespace ggnb
