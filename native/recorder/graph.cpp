#include "graph.h"

#include <algorithm>
#include <map>
#include <set>

#include "process.h"

namespace ggnb {
namespace {

bool is_view(std::string_view op) {
  return op == "VIEW" || op == "RESHAPE" || op == "PERMUTE" || op == "TRANSPOSE";
}

std::vector<const char*> flags_of(const Entry& entry) {
  std::vector<const char*> flags;
  if (entry.tensor->flags & kInput) flags.push_back("input");
  if (entry.tensor->flags & kOutput) flags.push_back("output");
  if (entry.tensor->flags & kParam) flags.push_back("param");
  if (entry.tensor->flags & kLoss) flags.push_back("loss");
  if (entry.weight) flags.push_back("weight");
  if (entry.skipped) flags.push_back("skipped");
  return flags;
}

}  // namespace

int usage(const Api& api, const Tensor* tensor) {
  return tensor->buffer ? api.ggml_backend_buffer_get_usage(tensor->buffer) : 0;
}

Table::Table(const Api& api, Graph* graph, const Copies& copies, const BackendOf& backend_of)
    : api_(api), nodes_(api.ggml_graph_n_nodes(graph)), entries_(nodes_, Entry{nullptr}) {
  const bool known = api.knows(graph);
  for (int i = 0; known && i < graph->n_leafs; ++i) add(graph->leafs[i], copies);
  for (int i = 0; i < nodes_; ++i) {
    Tensor* tensor = api.ggml_graph_nodes(graph)[i];
    Entry node = {tensor, api.ggml_op_desc(tensor)};
    for (Tensor* source : tensor->src) {
      node.src.push_back(!source ? -1 : source == tensor ? i : add(source, copies));
    }
    while (!node.src.empty() && node.src.back() < 0) node.src.pop_back();
    node.root = tensor->view_src ? add(tensor->view_src, copies) : i;
    if (const std::optional<Backend*> runner = backend_of(tensor)) {
      node.runner = *runner;
      node.backend = *runner ? api.ggml_backend_name(*runner) : "CPU";
    }
    // Releases without ggml_build_forward_select have no such flag, and compute every node.
    node.skipped =
        api.ggml_build_forward_select && node.op != "NONE" && !(tensor->flags & kCompute);
    node.computes = node.op != "NONE" && !is_view(node.op) && !node.skipped;
    if (node.computes && node.root != i) entries_[node.root].written = true;
    entries_[i] = std::move(node);
    indices_[tensor] = i;
  }
  for (int i = 0; known && graph->grads && api.ggml_graph_get_grad && i < nodes_; ++i) {
    const int gradient = find(api.ggml_graph_get_grad(graph, entries_[i].tensor));
    if (gradient >= 0) gradients_.emplace_back(i, gradient);
  }
  find_fills();
  find_buffers();
}

void Table::find_buffers() {
  const Memory memory(api_);
  for (Entry& entry : entries_) {
    // Stopping at a partial sum would leave out the summing.
    entry.split = memory.is_split(root_of(entry.tensor)) ||
                  (entry.computes && entry.backend && is_meta(entry.backend));
    if (!entry.tensor->data || entry.split) continue;
    Buffer* buffer = root_of(entry.tensor)->buffer;
    const auto address = reinterpret_cast<uintptr_t>(entry.tensor->data);
    auto known = std::find_if(buffers_.begin(), buffers_.end(),
                              [&](const auto& other) { return other.first == buffer; });
    if (known == buffers_.end()) known = buffers_.insert(known, {buffer, address});
    known->second = std::min(known->second, address);
    entry.buffer = known - buffers_.begin();
  }
}

std::vector<uintptr_t> Table::bases() const {
  std::vector<uintptr_t> bases;
  for (const auto& [buffer, base] : buffers_) bases.push_back(base);
  return bases;
}

// A scheduler makes all of a split's copies before its first node. A split starts where the
// backend changes, and at a node whose weights have to be brought over.
void Table::find_fills() {
  int start = -1;
  for (int i = 0; i < nodes_; ++i) {
    const Entry& node = entries_[i];
    if (node.op == "NONE" || is_view(node.op)) continue;
    if (start < 0 || entries_[start].runner != node.runner) start = i;
    std::vector<Entry*> fresh;
    for (int source : node.src) {
      Entry* copy = source < 0 ? nullptr : &entries_[source];
      if (!copy || copy->original < 0 || copy->filled_at >= 0) continue;
      fresh.push_back(copy);
      has_copies_ = true;
      if (usage(api_, root_of(entries_[copy->original].tensor)) == kWeightsBuffer) start = i;
    }
    for (Entry* copy : fresh) copy->filled_at = start;
  }
}

// Whatever is used before a node has made it is a leaf here, even if another graph computed it.
int Table::add(Tensor* tensor, const Copies& copies) {
  if (int index = find(tensor); index >= 0) return index;
  Entry leaf = {tensor};
  if (auto copy = copies.find(tensor); copy != copies.end()) leaf.original = add(copy->second, {});
  leaf.root = tensor->view_src ? add(tensor->view_src, {}) : size();
  entries_.push_back(leaf);
  return indices_[tensor] = size() - 1;
}

int Table::find(const Tensor* tensor) const {
  auto found = indices_.find(tensor);
  return found == indices_.end() ? -1 : found->second;
}

int Table::behind(int index) const {
  return entries_[index].original >= 0 ? entries_[index].original : index;
}

std::string Table::describe(const Options& options, Weights& weights, Origins& origins,
                            const std::vector<size_t>& models) const {
  Json json;
  json.open('{').field("nodes", nodes_).key("ggml").open('{');
  describe_build(api_, options.preload, json);
  json.close('}').key("devices").open('{');
  std::set<std::string_view> backends;
  for (const Entry& entry : entries_) {
    if (!entry.backend || !backends.insert(entry.backend).second) continue;
    describe_device(api_, entry.runner, json.key(entry.backend).open('{'));
    json.close('}');
  }
  json.close('}').key("files").open('[');
  for (size_t model : models) weights.describe(model, json);
  json.close(']').key("buffers").open('[');
  for (const auto& [buffer, base] : buffers_) {
    json.value(buffer ? api_.ggml_backend_buffer_name(buffer) : "");
  }
  json.close(']').key("types").open('{');
  std::map<int, bool> seen;
  for (const Entry& entry : entries_) {
    const int type = entry.tensor->type;
    if (!seen.emplace(type, true).second) continue;
    json.key(api_.ggml_type_name(type)).open('[');
    json.value(api_.ggml_blck_size(type)).value(api_.ggml_type_size(type)).close(']');
  }
  json.close('}').key("gradients").open('[');
  for (auto [tensor, gradient] : gradients_)
    json.open('[').value(tensor).value(gradient).close(']');
  json.close(']').key("tensors").open('[');
  std::vector<const Stack*> stacks;
  std::unordered_map<const Stack*, size_t> numbers;
  for (int index = 0; index < size(); ++index) {
    describe(index, models, json.open('{'));
    const Stack* stack = origins.of(entries_[index].tensor);
    if (stack && entries_[index].original < 0) {
      const auto [entry, is_new] = numbers.emplace(stack, stacks.size());
      if (is_new) stacks.push_back(stack);
      json.field("stack", entry->second);
    }
    json.close('}');
  }
  origins.describe(stacks, json.close(']'));
  return json.close('}').text();
}

void Table::describe(int index, const std::vector<size_t>& models, Json& json) const {
  const Entry& entry = entries_[index];
  const Tensor& tensor = *entry.tensor;
  json.field("name", name_of(&tensor)).field("op", entry.op);
  json.field("type", api_.ggml_type_name(tensor.type)).list("ne", tensor.ne).list("nb", tensor.nb);
  if (entry.op != "NONE") {
    json.key("src").open('[');
    for (int source : entry.src) source < 0 ? json.token("null") : json.value(source);
    size_t used = sizeof tensor.op_params;
    while (used && !tensor.op_params[used - 1]) --used;
    json.close(']').field("op_params", Json::hex(tensor.op_params, used));
  }
  if (entry.root != index) json.field("view_src", entry.root).field("offset", tensor.view_offs);
  if (entry.original >= 0) json.field("copy_of", entry.original);
  if (auto flags = flags_of(entry); !flags.empty()) json.list("flags", flags);
  if (entry.backend) json.field("backend", entry.backend);
  if (entry.buffer >= 0) {
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(tensor.data) - buffers_[entry.buffer].second;
    json.key("at").open('[').value(entry.buffer).value(offset).close(']');
  }
  if (const uint64_t overhang = entry.root == index ? Memory(api_).overhang(&tensor) : 0) {
    json.field("overhang", overhang);
  }
  if (entry.split) json.field("split", true);
  if (entry.left_out) json.field("left_out", true);
  if (entry.kept) json.field("kept", true);
  if (const auto& reference = entry.reference) {
    const auto file = std::find(models.begin(), models.end(), reference->model) - models.begin();
    json.key("stored").open('[').value(file).value(reference->offset).value(reference->crc);
    json.close(']');
  }
}

}  // namespace ggnb
