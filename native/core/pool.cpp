#include "core/pool.h"

#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/scalar.h"

namespace ggnb {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Lets threads wait for a condition on atomics: they spin for the usual short gap, then sleep.
// Sleeping frees the core for a team-mate that another process has pushed off its own.
class Signal {
 public:
  template <class Condition>
  void wait(const Condition& ready) {
    const auto deadline = Clock::now() + 100us;
    while (!ready()) {
      if (Clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      changed_.wait(lock, ready);
      --sleepers_;
      return;
    }
  }

  void notify() {
    if (sleepers_ == 0) return;
    std::unique_lock{mutex_}.unlock();  // a thread that is about to sleep does so first
    changed_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

// More threads than this share parts, since each thread looks at every part before it rests.
constexpr int kMostParts = 16;

// The pool of the last team that finished.
std::atomic<Pool*> spare_pool{nullptr};

// A forked child has none of the workers, so it must neither use nor join them.
[[maybe_unused]] const int forget_on_fork =
    pthread_atfork(nullptr, nullptr, [] { spare_pool = nullptr; });

}  // namespace

// A loop's tasks are cut into parts, one for each thread. A thread does its own part in order and
// then helps with the others, so from loop to loop it tends to meet the data that its cache holds.
// A loop ends when its tasks are done, not when every worker has reported, so a worker that gets no
// time on a core holds nobody up.
class Pool {
 public:
  explicit Pool(int threads) : threads(threads), parts_(std::min(threads, kMostParts)) {
    workers_.reserve(threads);
    try {
      for (int i = 1; i < threads; ++i) workers_.emplace_back([this, i] { serve(i % parts_); });
    } catch (const std::system_error&) {
      // The system allows no more threads. Fewer give the same result.
    }
  }

  ~Pool() {
    closing_ = true;
    posted_.notify();
    for (std::thread& worker : workers_) worker.join();
  }

  void run(const Team::Loop& loop, Team& team) {
    loop_ = loop;
    unfinished_ = loop.count;
    for (int part = 0; part < parts_; ++part)
      unclaimed_[part].count = start(part + 1) - start(part);
    ++loops_;
    posted_.notify();
    work(0, &team);
    finished_.wait([this] { return unfinished_ == 0; });
    if (failed_task_ == kNone) return;
    failed_task_ = kNone;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  const int threads;

 private:
  static constexpr int64_t kNone = INT64_MAX, kInterruption = -1;

  int64_t start(int part) const { return (loop_.count * part + parts_ - 1) / parts_; }

  void serve(int own) {
    while (!closing_) {
      const uint64_t seen = loops_;
      work(own, nullptr);
      posted_.wait([&] { return loops_ != seen || closing_; });
    }
  }

  // A claimed task keeps its loop from ending, so `loop_` is read only after the claim.
  // Threads that race for a part's last task leave its count below zero.
  void work(int own, Team* caller) {
    int64_t done = 0;
    for (int turn = 0; turn < parts_; ++turn) {
      const int part = (own + turn) % parts_;
      std::atomic<int64_t>& unclaimed = unclaimed_[part].count;
      for (int64_t left; unclaimed > 0 && (left = unclaimed--) > 0; ++done) {
        const int64_t task = start(part + 1) - left;
        if (task > failed_task_) {
          done += std::max<int64_t>(unclaimed.exchange(0), 0);
          continue;
        }
        attempt(task, [&] { loop_.call(loop_.task, task); });
        if (caller) attempt(kInterruption, [&] { caller->check_in(); });
      }
    }
    if (done && (unfinished_ -= done) == 0) finished_.notify();
  }

  // Keeps the exception of the earliest task, which is the one that a single thread would meet.
  template <class Action>
  void attempt(int64_t task, const Action& action) {
    try {
      action();
    } catch (...) {
      std::lock_guard lock(failure_mutex_);
      if (failed_task_ < task) return;
      failed_task_ = task;
      failure_ = std::current_exception();
    }
  }

  struct alignas(64) Unclaimed {  // in a cache line of its own
    std::atomic<int64_t> count{0};
  };

  const int parts_;
  Team::Loop loop_{};
  std::atomic<uint64_t> loops_{0};
  std::atomic<int64_t> failed_task_{kNone};
  std::atomic<bool> closing_{false};
  Unclaimed unclaimed_[kMostParts];
  std::atomic<int64_t> unfinished_{0};
  Signal posted_, finished_;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
};

int available_cores() {
  int64_t cores = std::thread::hardware_concurrency();
#ifdef __linux__
  static const int64_t quota = [] {
    long long allowed = 0, period = 0;
    if (std::FILE* file = std::fopen("/sys/fs/cgroup/cpu.max", "r")) {
      if (std::fscanf(file, "%lld %lld", &allowed, &period) != 2) period = 0;
      std::fclose(file);
    }
    return period > 0 ? (allowed + period - 1) / period : INT32_MAX;
  }();
  if (cpu_set_t set; sched_getaffinity(0, sizeof set, &set) == 0) cores = CPU_COUNT(&set);
  cores = std::min(cores, quota);
#endif
  return static_cast<int>(std::clamp<int64_t>(cores, 1, 1024));
}

Team::Team(int threads, std::function<void()> poll)
    : threads_(threads), poll_(std::move(poll)), polled_(Clock::now()) {
  require(threads >= 0 && threads <= 1024, "threads must be from 1 to 1024");
}

Team::~Team() {
  if (pool_) delete spare_pool.exchange(pool_.release());
}

void Team::check_in() {
  if (!poll_ || Clock::now() - polled_ < 50ms) return;
  poll_();
  polled_ = Clock::now();
}

int Team::threads() { return threads_ ? threads_ : threads_ = available_cores(); }

// Each of the pool's parts is cut alike. A range is half of what is left for each of its threads.
Team::Shares::Shares(Team& team, int64_t count, int64_t least, int64_t most)
    : count_(count), most_(most) {
  const int64_t threads = count > least ? team.threads() : 1;
  parts_ = std::min<int64_t>(threads, kMostParts);
  const int64_t cuts = threads > 1 ? 2 * ceil_div(threads, parts_) : 1,
                length = ceil_div(count, parts_);
  longest_ = std::max<int64_t>(length / most - cuts, 0);
  starts_.reserve(8 * cuts);
  for (int64_t at = longest_ * most; at < length;
       at += std::clamp((length - at) / cuts, least, most)) {
    starts_.push_back(at);
  }
  starts_.push_back(length);
}

int64_t Team::Shares::start(int64_t share) const {
  const int64_t each = size() / parts_, i = share % each;
  const int64_t within = i < longest_ ? i * most_ : starts_[i - longest_];
  return std::min(share / each * starts_.back() + within, count_);
}

void Team::run(const Loop& loop) {
  if (loop.count <= 1 || threads() == 1 || in_order) {
    for (int64_t i = 0; i < loop.count; ++i) {
      loop.call(loop.task, i);
      check_in();
    }
    return;
  }
  if (!pool_) pool_.reset(spare_pool.exchange(nullptr));
  if (!pool_ || pool_->threads != threads_) pool_ = std::make_unique<Pool>(threads_);
  pool_->run(loop, *this);
}

}  // namespace ggnb
