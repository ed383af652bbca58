// The process that judges a recording while it grows. It says how far it has got in a small file,
// which ggnb/_capture/pace.py writes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "options.h"

namespace ggnb {

// How much a recording holds.
struct Extent {
  uint64_t bytes, evaluations;
};

struct Pace {
  uint64_t heartbeat;  // CLOCK_MONOTONIC, in nanoseconds
  Extent limit;        // no evaluation is to begin while the recording holds more
  uint64_t closed;     // no more evaluations are wanted
  // The records before `resume.bytes` may be gone. That offset is an EVAL record's.
  Extent resume;
  uint64_t resume_last_note;
  uint64_t crc;
};

constexpr char kFollowerGone[] = "the process that was judging it could not be reached";

// Nothing if there is no follower, or it has died.
std::optional<Pace> read_pace(const Options& options);

enum class Follower { kReady, kClosed, kGone };

// Waits while the follower is behind, unless it has been suspended.
Follower await_follower(const Options& options, Extent extent);

// While one of these lives, an empty file beside the follower's shows that the program is in an
// evaluation or waits to begin one. The file outlasts a program that is ended meanwhile.
class Busy {
 public:
  explicit Busy(const Options& options);
  Busy(const Busy&) = delete;
  ~Busy();

 private:
  const Options& options_;
  std::string path_;
};

}  // namespace ggnb
