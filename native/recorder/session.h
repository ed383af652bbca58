// All that the recorder keeps for one process.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "file.h"
#include "graph.h"
#include "live.h"
#include "options.h"
#include "origins.h"
#include "values.h"
#include "weights.h"

namespace ggnb {

class Session {
 public:
  static Session& get();

  bool active() const { return active_; }
  // Whether a graph that is built now may yet be recorded.
  bool wants_graphs() const { return active_ && !has_all_; }

  // Runs `step` under the lock. If it fails, recording stops and the program carries on. The lock
  // is never held while ggml computes, so threads may wait for one another as they please.
  template <class Step>
  bool attempt(const Api& api, Step&& step) {
    if (!active_) return false;
    std::lock_guard<std::recursive_mutex> lock(mutex_);
    if (!active_) return false;
    try {
      api.require();
      step();
      return true;
    } catch (const std::exception& error) {
      stop(error.what());
      return false;
    }
  }

  // For what other threads could otherwise meet half destroyed, even after recording has stopped.
  std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(mutex_); }

  // Waits while whoever judges the recording is behind, without the lock, so that other threads
  // finish their evaluations. Says whether another is wanted.
  bool await_follower(const Api& api);

  // The rest is for use within `attempt`.

  // Counts an evaluation, and gives its number in this process if it is to be recorded.
  std::optional<uint64_t> admit(bool warmup);
  // Writes an EVAL record, and gives its offset. `graph` is the payload of its GRPH.
  uint64_t begin_evaluation(const std::string& graph, bool warmup, const std::string& details);

  const Options options = Options::from_environment();
  File file{options};
  Values values{file};
  Weights weights{options, file};
  Origins origins;
  Suspicion suspicion;
  std::unordered_map<const Scheduler*, Copies> copies;
  bool caught = false;  // whether the flight recorder has kept its evaluation

 private:
  Session();
  void stop(const char* reason);
  // The GRPH record with this payload. Token after token, a model's graph stays the same.
  uint64_t graph_record(const std::string& payload);

  std::recursive_mutex mutex_;
  std::atomic<bool> active_{!options.path.empty()};
  std::atomic<bool> has_all_{false};  // of the evaluations that were chosen
  uint64_t evaluations_ = 0, warmups_ = 0;
  std::deque<std::pair<std::string, uint64_t>> recent_graphs_;
};

}  // namespace ggnb
