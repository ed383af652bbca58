// Threads that share the tasks of one loop at a time.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace ggnb {

// The cores that this process may use, by its affinity and its cgroup's quota.
int available_cores();

class Pool;

// The calling thread and `threads - 1` borrowed workers. Each call from Python has its own team.
class Team {
 public:
  // Zero threads means one for each core.
  // `poll` runs on the calling thread between tasks, about 20 times a second. It may throw.
  explicit Team(int threads, std::function<void()> poll = {});
  ~Team();

  // Calls `task(i)` for each i below `count`, in any order, on any thread. An exception cancels the
  // later tasks that have not begun, and the earliest task's is thrown here.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    run({count, &task, [](const void* f, int64_t i) { (*static_cast<const Task*>(f))(i); }});
  }

  // Calls `task(begin, end)` for ranges that cover [0, count), where one item takes about `cost`
  // arithmetic operations. The ranges do not depend on the number of threads.
  template <class Task>
  void for_ranges(int64_t count, int64_t cost, const Task& task) {
    const int64_t step = std::max<int64_t>(1, kTaskCost / std::max<int64_t>(cost, 1));
    for_each((count + step - 1) / step,
             [&](int64_t i) { task(i * step, std::min(count, (i + 1) * step)); });
  }

  // Calls `task(begin, end)` for ranges of `least` to `most` items that cover [0, count). They
  // start long, so that a thread goes through memory in order, and shrink, so that all threads end
  // together. The ranges depend on the number of threads, so the results must not depend on them.
  template <class Task>
  void for_shares(int64_t count, int64_t least, int64_t most, const Task& task) {
    const Shares shares(*this, count, least, most);
    for_each(shares.size(), [&](int64_t i) { task(shares.start(i), shares.start(i + 1)); });
  }

  // Lets `poll` run. For the calling thread, in long work that is not split into tasks.
  void check_in();

  bool in_order = false;  // run tasks one after another, because they may write to the same bytes

 private:
  friend class Pool;
  static constexpr int64_t kTaskCost = 8192;

  struct Loop {
    int64_t count;
    const void* task;
    void (*call)(const void* task, int64_t index);
  };
  void run(const Loop& loop);
  int threads();

  class Shares {
   public:
    Shares(Team& team, int64_t count, int64_t least, int64_t most);
    int64_t size() const { return parts_ * (longest_ + starts_.size() - 1); }
    int64_t start(int64_t share) const;

   private:
    int64_t count_, most_, parts_;
    int64_t longest_;              // how many ranges of `most` items begin a part
    std::vector<int64_t> starts_;  // of its other ranges, and then its length
  };

  int threads_;
  std::function<void()> poll_;
  std::chrono::steady_clock::time_point polled_;
  std::unique_ptr<Pool> pool_;
};

}  // namespace ggnb
