#include "requests.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <mutex>
#include <utility>

#include "ggml.h"

namespace ggnb {
namespace {

thread_local Request* current = nullptr;

struct History {
  std::mutex mutex;
  uint64_t parts = 0;
  std::map<std::pair<void*, int32_t>, uint64_t> latest;  // part, by memory and sequence
};

History& history() {
  static History* const only = new History;  // other threads may decode while the program exits
  return *only;
}

}  // namespace

Request::Request(void* decode, void* context, const Batch& batch)
    : outer_(std::exchange(current, this)) {
  const auto get_memory = reinterpret_cast<void* (*)(void*)>(beside(decode, "llama_get_memory"));
  const auto last_position =
      reinterpret_cast<int32_t (*)(void*, int32_t)>(beside(decode, "llama_memory_seq_pos_max"));
  void* memory = get_memory && last_position && context ? get_memory(context) : nullptr;
  // Without positions, only sequence 0 is asked after: llama.cpp aborts on one that it lacks.
  const bool numbered = batch.n_seq_id && batch.seq_id;
  if (!memory || !batch.token || (numbered && !batch.pos)) return;
  const int32_t start = batch.pos ? 0 : last_position(memory, 0) + 1;
  const std::lock_guard lock(history().mutex);
  auto& latest = history().latest;
  for (int32_t row = 0; row < batch.n_tokens; ++row) {
    std::vector<int32_t> sequences{0};
    if (numbered && batch.n_seq_id[row] > 0) {
      sequences.assign(batch.seq_id[row], batch.seq_id[row] + batch.n_seq_id[row]);
    }
    auto part = std::find_if(parts_.begin(), parts_.end(),
                             [&](const Part& other) { return other.sequences == sequences; });
    if (part == parts_.end()) {
      part = parts_.insert(part, {sequences, {}, {}, history().parts++, {}});
      const auto before = latest.find({memory, sequences[0]});
      if (before != latest.end()) part->after = before->second;
      for (int32_t sequence : sequences) latest[{memory, sequence}] = part->number;
    }
    part->tokens.push_back(batch.token[row]);
    part->positions.push_back(batch.pos ? batch.pos[row] : start + row);
  }
}

Request::~Request() { current = outer_; }

void Request::count_evaluation() {
  if (current) ++current->evaluations_;
}

void Request::describe(Json& details) {
  if (!current || current->parts_.empty()) return;
  details.key("request").open('{').field("step", current->evaluations_ - 1).key("parts").open('[');
  for (const Part& part : current->parts_) {
    details.open('{').field("number", part.number).list("sequences", part.sequences);
    if (part.after) details.field("after", *part.after);
    details.list("tokens", part.tokens).list("positions", part.positions).close('}');
  }
  details.close(']').close('}');
}

void sequence_copied(void* memory, int32_t from, int32_t to) {
  const std::lock_guard lock(history().mutex);
  auto& latest = history().latest;
  if (const auto source = latest.find({memory, from}); source != latest.end()) {
    latest[{memory, to}] = source->second;
  } else {
    latest.erase({memory, to});
  }
}

void state_restored(int32_t sequence) {
  const std::lock_guard lock(history().mutex);
  auto& latest = history().latest;
  for (auto entry = latest.begin(); entry != latest.end();) {
    entry =
        sequence < 0 || entry->first.second == sequence ? latest.erase(entry) : std::next(entry);
  }
}

}  // namespace ggnb
