#include "evaluation.h"

#include <cerrno>
#include <cmath>
#include <set>
#include <utility>

#include "crc32.h"
#include "requests.h"

namespace ggnb {
namespace {

constexpr uint64_t kSmallLeaf = 1 << 16;    // up to this size, a cache is saved whole
constexpr uint64_t kSmallWeight = 1 << 14;  // up to this size, a weight is watched as a cache is

// Ops that make a mask: their -inf comes from a parameter, or from the logarithm of zero.
bool makes_masks(std::string_view op) {
  return op == "DIAG_MASK_INF" || op == "FILL" || op == "LOG";
}

}  // namespace

Evaluation::Evaluation(Session& session, const Api& api, Table table, uint64_t ordinal, bool warmup)
    : session_(session),
      api_(api),
      table_(std::move(table)),
      memory_(api),
      states_(table_.size()),
      watching_(session.options.mode == Mode::kFlight),
      holding_(watching_ && !warmup && !session.caught),
      keeping_(session.options.mode == Mode::kFull),
      spill_(session.options) {
  select(table_, session.options);
  if (watching_ || keeping_) find_uses();
  const std::string graph =
      table_.describe(session.options, session.weights, session.origins, find_weights());
  Json details;
  details.open('{').field("ordinal", ordinal);
  details.list("bases", table_.bases());
  Request::describe(details);
  details.field("program", std::string_view(program_invocation_short_name)).close('}');
  record_ = session.begin_evaluation(graph, warmup, details.text());
  if (keeping_ || holding_) {
    auto handler = [this](const Change& change, Span bytes) { save_change(change, bytes); };
    live_.emplace(api, table_, session.suspicion, warmup, handler);
    edits_.emplace(api, table_, session.weights, handler);
  }
  for (int i = 0; i < table_.size(); ++i) {
    // The allocator lends any other leaf's memory to earlier nodes, so it is saved at first use.
    const Tensor* tensor = table_[i].tensor;
    if (tensor->flags & kInput || usage(api, tensor) != kComputeBuffer) save_leaf(i);
    if (table_[i].original >= 0) save_leaf(table_[table_[i].original].root);
    if (table_[i].filled_at >= 0 && (keeping_ || watching_)) fills_.emplace(table_[i].filled_at, i);
  }
}

void Evaluation::find_uses() {
  std::vector<bool> consumed(table_.size());
  auto use = [&](int index, bool reads) {
    const Entry& entry = table_[table_.behind(index)];
    if (table_[entry.root].op != "NONE") return;
    State& state = states_[entry.root];
    if (!state.used && !reads) {
      state.overwritten = entry.tensor == table_[entry.root].tensor;
    }
    state.used = true;
    if (reads && table_[entry.root].written) add_ranges(api_, entry.tensor, state.read);
  };
  for (int i = 0; i < table_.nodes(); ++i) {
    const Entry& node = table_[i];
    for (size_t slot = 0; slot < node.src.size(); ++slot) {
      if (node.src[slot] < 0) continue;
      consumed[table_.behind(node.src[slot])] = true;
      if (!node.computes || (node.is_destination(slot) && node.op != "CPY")) continue;
      use(node.src[slot], !node.is_destination(slot));
    }
    if (node.computes) states_[node.root].used |= table_[node.root].op == "NONE";
  }
  for (int i = 0; i < table_.nodes(); ++i) {
    if (!consumed[i] && !table_[i].computes && !table_[i].skipped) use(i, true);
  }
}

// Marks the weights, and gives the files that they come from, in the order of opening.
std::vector<size_t> Evaluation::find_weights() {
  Weights& weights = session_.weights;
  Mappings mappings;
  std::set<size_t> models;
  std::vector<bool> needed(table_.size(), !session_.options.is_selective());
  for (int i = 0; i < table_.nodes(); ++i) {
    for (int source : table_[i].src) {
      if (source >= 0 && table_[i].kept) needed[table_[table_.behind(source)].root] = true;
    }
  }
  for (int i = 0; i < table_.size(); ++i) {
    Entry& entry = table_[i];
    if (entry.op != "NONE" || entry.root != i || entry.original >= 0) continue;
    std::optional<size_t> model = weights.model_of(entry.tensor);
    if (api_.ggml_nbytes(entry.tensor) == 0) continue;
    const bool fixed =
        usage(api_, entry.tensor) == kWeightsBuffer || memory_.is_repacked(entry.tensor);
    entry.weight = fixed || model;
    if (entry.weight && (watching_ || keeping_)) {
      weights.verify(memory_, entry.tensor);
      entry.constant = fixed && !entry.written && !(entry.tensor->flags & kParam) &&
                       !(weights.keeps_changing(entry.tensor) && memory_.can_read(entry.tensor));
      const bool may_read = needed[i] || memory_.is_host(entry.tensor);
      entry.reference =
          weights.find(api_, memory_, mappings, entry.tensor, entry.constant, may_read);
      entry.left_out = !may_read && !entry.reference && memory_.can_read(entry.tensor);
      if (entry.reference) model = entry.reference->model;
      states_[i].used = !entry.left_out && (memory_.can_read(entry.tensor) || entry.constant);
    }
    if (model) models.insert({*model, weights.first_shard(*model)});
  }
  return {models.begin(), models.end()};
}

void Evaluation::save_leaf(int index) {
  State& state = states_[index];
  const Entry& leaf = table_[index];
  if (!std::exchange(state.used, false)) return;
  const bool is_fixed_weight = leaf.weight && !leaf.written;
  if (live_ && is_fixed_weight) watch_weight(index);
  if (leaf.reference && !session_.options.embed_weights) return;
  if (leaf.constant) return save_constant(index);
  if (!memory_.can_read(leaf.tensor)) return;
  const uint64_t size = api_.ggml_nbytes(leaf.tensor);
  const bool is_cache = leaf.written && size > kSmallLeaf;
  Ranges ranges = is_cache ? merged(std::move(state.read), size) : memory_.whole(leaf.tensor);
  if (state.overwritten) ranges.clear();
  // The flight recorder passes over caches and weights, unless they may be needed for a replay.
  const bool watched = watching_ && !leaf.written && !leaf.weight;
  if (!watched && !holding_ && !keeping_) return;
  const Span bytes = memory_.read(leaf.tensor, ranges);
  save(index, ranges, bytes);
  if (live_ && !is_fixed_weight && running_ == 0) live_->watch(index, ranges, bytes);
  if (watched) watch(index, bytes, NAN);
}

// Only while a scheduler makes copies can the program write to a weight unseen. Without copies,
// whatever does that is a kernel.
void Evaluation::watch_weight(int index) {
  const Tensor* weight = table_[index].tensor;
  if (!memory_.can_read(weight)) return;
  const bool is_live =
      !table_.has_copies() && memory_.is_host(weight) && api_.ggml_nbytes(weight) <= kSmallWeight;
  edits_->watch(index, !is_live && !table_[index].reference);
  if (!is_live) return;
  const Ranges ranges = memory_.whole(weight);
  live_->watch(index, ranges, memory_.read(weight, ranges));
}

void Evaluation::save_constant(int index) {
  auto write = [this, index](Span) {
    const Tensor* tensor = table_[index].tensor;
    const Piece whole = {0, api_.ggml_nbytes(tensor), session_.weights.embed(memory_, tensor), 0};
    const uint64_t patches = 0;
    if (!whole.record) return;
    session_.file.append("VALU", {{&patches, 8}, {&whole, sizeof whole}}, record_, index);
  };
  if (keeping_) write({nullptr, 0});
  if (holding_) spill_.add({nullptr, 0}, write);
}

void Evaluation::save(int index, const Ranges& ranges, Span bytes) {
  auto write = [this, index, ranges](Span bytes) {
    const Entry& entry = table_[index];
    Values& values = session_.values;
    const uint64_t patches = entry.root != index;
    const std::vector<Piece> pieces =
        patches          ? values.save(ranges, bytes)
        : entry.computes ? values.save_whole(bytes)
                         : values.save_changes(place_of(entry.tensor), ranges, bytes);
    session_.file.append("VALU", {{&patches, 8}, pieces}, record_, index);
  };
  if (keeping_) write(bytes);
  if (holding_) spill_.add(bytes, write);
}

void Evaluation::save_change(const Change& change, Span bytes) {
  const int victim = victim_of(table_, change);
  Ranges ranges = change.ranges;
  // To a reader, a scheduler's copy is a view of the original's buffer.
  const Tensor* original = table_[table_.behind(victim)].tensor;
  if (table_[victim].original >= 0 && original->view_src) {
    for (Range& range : ranges) range.start += original->view_offs;
  }
  auto write = [this, victim, ranges, text = describe(table_, change)](Span bytes) {
    const uint64_t about = session_.file.append("CHNG", {text}, record_, victim);
    const std::vector<Piece> pieces = session_.values.save(ranges, bytes);
    session_.file.append("CVAL", {{&about, 8}, pieces}, record_, victim);
  };
  if (keeping_) write(bytes);
  if (holding_) spill_.add(bytes, write);
}

// A copy that outlasts its first reader, as that of a mask does, can be overwritten too.
void Evaluation::watch_copies(int index) {
  for (int source : table_[index].src) {
    if (source < 0 || table_[source].original < 0) continue;
    const Entry &copy = table_[source], &original = table_[table_[copy.original].root];
    if (std::exchange(states_[source].watched, true) || running_ > 0 || !table_[index].kept)
      continue;
    if (copy.written || original.weight || !(original.kept || original.op == "NONE")) continue;
    if (!memory_.can_read(copy.tensor) || !live_->is_needed_after(source, index)) continue;
    if (Backend* runner = table_[index].runner) api_.ggml_backend_synchronize(runner);
    const Ranges ranges = memory_.whole(copy.tensor);
    live_->watch(source, ranges, memory_.read(copy.tensor, ranges));
  }
}

void Evaluation::save_node(int index, double seconds) {
  const Tensor* node = table_[index].tensor;
  if (memory_.can_read(root_of(node))) {
    const Ranges ranges = memory_.written_by(node);
    const Span bytes = memory_.read(root_of(node), ranges);
    save(index, ranges, bytes);
    if (live_) {
      live_->wrote(index, ranges, bytes);
      live_->verify_after(index);
    }
    if (watching_) return watch(index, bytes, seconds);
  }
  session_.file.append("SEEN", {{&seconds, 8}}, record_, index);
}

// Writes a tensor's statistics, and on an unexpected NaN or Inf all the values held back so far.
void Evaluation::watch(int index, Span bytes, double seconds) {
  const Entry& entry = table_[index];
  const std::optional<Stats> stats = stats_of(api_.ggml_type_name(entry.tensor->type), bytes);
  std::vector<Span> payload = {{&seconds, 8}};
  if (stats) payload.push_back({&*stats, sizeof *stats});
  session_.file.append("SEEN", payload, record_, index);
  if (!stats || !holding_) return;
  const bool is_mask = !entry.computes || stats->zero + stats->neg_inf == stats->count;
  const bool unexpected =
      stats->nan || stats->pos_inf || (stats->neg_inf && !is_mask && !may_have_neg_inf(index));
  states_[entry.root].has_neg_inf |= stats->neg_inf > 0;
  if (!unexpected) return;
  holding_ = false;
  if (std::exchange(session_.caught, true)) return;
  keeping_ = true;
  Json note;
  note.open('{').field("caught", session_.file.number_of(record_)).close('}');
  session_.file.append("NOTE", {note.text()});
  spill_.release();
}

// -inf is normal in masks, and in what is made of them.
bool Evaluation::may_have_neg_inf(int index) {
  if (makes_masks(table_[index].op)) return true;
  return std::any_of(table_[index].src.begin(), table_[index].src.end(), [&](int source) {
    return source >= 0 && states_[table_[table_.behind(source)].root].has_neg_inf;
  });
}

// Only the time of all of a split's copies can be had, so each gets its share by size.
void Evaluation::time_copies(int index) {
  const auto [first, end] = fills_.equal_range(index);
  if (first == end) return;
  const Clock::time_point start = Clock::now();
  if (Backend* runner = table_[index].runner) api_.ggml_backend_synchronize(runner);
  const double seconds = std::exchange(waited_, 0) + seconds_since(start);
  auto size = [&](auto fill) { return api_.ggml_nbytes(table_[fill->second].tensor) + 1.0; };
  double total = 0;
  for (auto fill = first; fill != end; ++fill) total += size(fill);
  for (auto fill = first; running_ == 0 && fill != end; ++fill) {
    const double share = seconds * size(fill) / total;
    session_.file.append("SEEN", {{&share, 8}}, record_, fill->second);
  }
}

bool Evaluation::before(const Tensor* node) {
  const int index = table_.find(node);
  if (index < 0) return false;
  time_copies(index);
  const Entry& entry = table_[index];
  if (!entry.computes) return false;
  for (int source : entry.src) {
    if (source >= 0) save_leaf(table_[source].root);
  }
  save_leaf(entry.root);
  if (live_) {
    if (entry.kept) edits_->before(index);
    watch_copies(index);
    live_->before(index);
  }
  if (holding_ && !entry.kept) states_[entry.root].has_neg_inf |= may_have_neg_inf(index);
  ++running_;
  started_ = Clock::now();
  return entry.kept;
}

void Evaluation::after(const Tensor* node) {
  const double elapsed = seconds_since(started_);
  waited_ = 0;
  const bool alone = std::exchange(running_, 0) == 1;
  const int index = table_.find(node);
  if (index >= 0 && table_[index].kept) save_node(index, alone ? elapsed : NAN);
}

// The kept node whose result `node` is, or is a view of; -1 if there is none.
int Evaluation::maker_of(const Tensor* node) {
  int index = table_.find(node);
  if (index < 0 || table_[index].skipped) return -1;
  if (!table_[index].computes && !table_[table_[index].root].written) index = table_[index].root;
  return table_[index].kept && memory_.can_read(root_of(node)) ? index : -1;
}

uint32_t Evaluation::digest(const Tensor* node) {
  const int index = maker_of(node);
  if (index < 0) return 0;
  const Span bytes = memory_.read(root_of(node), memory_.written_by(table_[index].tensor));
  return crc32(bytes.data, bytes.size);
}

void Evaluation::changed(const Tensor* node) { save_node(maker_of(node), NAN); }

void Evaluation::after_callback() {
  if (live_) live_->after_callback(running_ == 0);
}

void Evaluation::finish(int status) {
  for (int i = 0; status == 0 && i < table_.size(); ++i) save_leaf(i);  // those only viewed
  session_.file.append("DONE", {Json().open('{').field("status", status).close('}').text()},
                       record_);
}

}  // namespace ggnb
