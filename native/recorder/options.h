// What `gg.record` asked for. It reaches the recorder through GGNB_RECORD_* variables.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace ggnb {

enum class Mode { kFull, kStructure, kFlight };

// The numbers start, start + step, … below stop.
struct Progression {
  uint64_t start, stop, step;
};

bool contains(const std::vector<Progression>& numbers, uint64_t number);

struct Options {
  std::string path;     // empty if this process is not to be recorded
  std::string draft;    // the file's name until it holds an evaluation
  std::string pace;     // the follower's file, if the recording is judged while it grows
  std::string preload;  // the other libraries in LD_PRELOAD
  uint64_t inode = 0;
  uint64_t reach = UINT64_MAX;  // how far back a record may refer, if the follower drops the rest
  uint64_t max_size = UINT64_MAX;
  uint64_t first = UINT64_MAX;  // how many evaluations to record, besides warm-ups
  Mode mode = Mode::kFull;
  bool embed_weights = false;
  bool fused = false;  // run each evaluation again, undisturbed
  std::optional<std::vector<std::string>> keep;
  std::optional<std::vector<Progression>> layers, evaluations;

  bool is_temporary() const { return reach != UINT64_MAX; }

  bool is_selective() const { return (keep || layers) && !embed_weights; }

  static Options from_environment();
};

}  // namespace ggnb
