#include "follower.h"

#include <fcntl.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#include <cstddef>
#include <cstdlib>

#include "crc32.h"
#include "io.h"

namespace ggnb {
namespace {

constexpr uint64_t kSecond = 1'000'000'000;
constexpr uint64_t kSilence = 5 * kSecond;  // ten heartbeats: the follower has been suspended
constexpr timespec kPoll = {0, kSecond / 500};
constexpr int kReads = 100;  // a read that meets a write may give half of each

uint64_t now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

}  // namespace

// The file is opened anew each time, since a program may close descriptors that it does not know.
std::optional<Pace> read_pace(const Options& options) {
  if (options.pace.empty()) return {};
  Descriptor file(open(options.pace.c_str(), O_RDONLY | O_CLOEXEC));
  // The follower holds the lock for as long as it lives.
  if (file.fd < 0 || flock(file.fd, LOCK_SH | LOCK_NB) == 0) return {};
  Pace pace;
  for (int i = 0; i < kReads && read_at(file.fd, &pace, sizeof pace, 0); ++i) {
    if (pace.crc == crc32(&pace, offsetof(Pace, crc))) return pace;
    nanosleep(&kPoll, nullptr);
  }
  return {};
}

Follower await_follower(const Options& options, Extent extent) {
  while (const std::optional<Pace> pace = read_pace(options)) {
    if (pace->closed) return Follower::kClosed;
    if (extent.bytes <= pace->limit.bytes && extent.evaluations <= pace->limit.evaluations) {
      return Follower::kReady;
    }
    if (now() > pace->heartbeat + kSilence) return Follower::kReady;
    nanosleep(&kPoll, nullptr);
  }
  return Follower::kGone;
}

Busy::Busy(const Options& options) : options_(options) {
  if (!read_pace(options)) return;
  path_ = options.pace + ".XXXXXX";
  if (Descriptor(mkostemp(path_.data(), O_CLOEXEC)).fd < 0) path_.clear();
}

// The file also stays once the follower has closed, since the program was not idle then.
Busy::~Busy() {
  if (path_.empty()) return;
  const std::optional<Pace> pace = read_pace(options_);
  if (!pace || !pace->closed) unlink(path_.c_str());
}

}  // namespace ggnb
