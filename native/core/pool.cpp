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

// The pool of the last team that finished.
std::atomic<Pool*> spare_pool{nullptr};

// A forked child has none of the workers, so it must neither use nor join them.
[[maybe_unused]] const int forget_on_fork =
    pthread_atfork(nullptr, nullptr, [] { spare_pool = nullptr; });

}  // namespace

// A loop ends when its tasks are done, not when every worker has reported, so a worker that gets no
// time on a core holds nobody up.
class Pool {
 public:
  explicit Pool(int threads) : threads(threads) {
    workers_.reserve(threads);
    try {
      for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { serve(); });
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
    unclaimed_ = loop.count;
    posted_.notify();
    work(&team);
    finished_.wait([this] { return unfinished_ == 0; });
    if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  const int threads;

 private:
  void serve() {
    while (!closing_) {
      work(nullptr);
      posted_.wait([this] { return unclaimed_ > 0 || closing_; });
    }
  }

  // A claimed task keeps its loop from ending, so `loop_` is read only after the claim.
  // Threads that race for the last task leave `unclaimed_` below zero.
  void work(Team* caller) {
    for (int64_t left; unclaimed_ > 0 && (left = unclaimed_--) > 0;) {
      int64_t done = 1;
      try {
        loop_.call(loop_.task, loop_.count - left);
        if (caller) caller->check_in();
      } catch (...) {
        fail_at(loop_.count - left);
        done += std::max<int64_t>(unclaimed_.exchange(0), 0);
      }
      if ((unfinished_ -= done) == 0) finished_.notify();
    }
  }

  // Keeps the exception of the earliest task, which is the one that a single thread would meet.
  void fail_at(int64_t task) {
    std::lock_guard lock(failure_mutex_);
    if (failed_.exchange(true) && failed_task_ < task) return;
    failed_task_ = task;
    failure_ = std::current_exception();
  }

  Team::Loop loop_{};
  std::atomic<int64_t> unclaimed_{0}, unfinished_{0};
  std::atomic<bool> closing_{false}, failed_{false};
  Signal posted_, finished_;
  std::mutex failure_mutex_;
  int64_t failed_task_ = 0;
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

void Team::run(const Loop& loop) {
  if (loop.count > 1 && threads_ == 0) threads_ = available_cores();
  if (loop.count <= 1 || threads_ == 1 || in_order) {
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
