// Seeded loops of every size on several teams at once, some of which fail or are interrupted. The
// tasks write plain memory, so ThreadSanitizer reports any ordering that the pool does not provide.
#include <cstdio>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "core/error.h"
#include "core/pool.h"

using namespace ggnb;
using namespace std::chrono_literals;

namespace {

constexpr int kCallers = 3, kLoopsInTeam = 20;

void one_loop(Team& team, std::mt19937& random) {
  std::vector<int> visits(random() % 40);
  const int64_t count = visits.size(), failing = random() % 4 ? count : random() % 40;
  const int64_t slow = random() % 400;  // long enough to put the others to sleep
  int64_t thrown = count;
  try {
    team.for_each(count, [&](int64_t task) {
      ++visits[task];
      if (task == slow) std::this_thread::sleep_for(300us);
      if (task >= failing) throw task;
    });
  } catch (int64_t task) {
    thrown = task;
  }
  require(thrown == std::min(failing, count), "the earliest failure was not the one thrown");
  for (int64_t task = 0; task < count; ++task) {
    require(task <= failing ? visits[task] == 1 : visits[task] <= 1, "a task did not run once");
  }
  if (random() % 16 == 0) std::this_thread::sleep_for(300us);
}

void share_out(Team& team, std::mt19937& random) {
  std::vector<int> visits(random() % 300);
  const int64_t least = 1 + random() % 5, most = least + random() % 20;
  team.for_shares(visits.size(), least, most, [&](int64_t begin, int64_t end) {
    require(end - begin <= most, "a range is too long");
    while (begin < end) ++visits.at(begin++);
  });
  for (const int count : visits) require(count == 1, "an item was not in one range");
}

void interrupt() {
  Team team(3, [] { throw 'C'; });
  try {
    team.for_each(int64_t{1} << 40, [](int64_t) {});
  } catch (char) {
    return;
  }
  fail("the loop was not interrupted");
}

}  // namespace

int main(int, char** arguments) {
  const int teams = std::stoi(arguments[1]);
  std::vector<std::thread> callers;
  for (int seed = 0; seed < kCallers; ++seed) {
    callers.emplace_back([=] {
      std::mt19937 random(seed);
      for (int i = 0; i < teams; ++i) {
        Team team(i % 20 ? 1 + random() % 4 : 19);  // 19 threads share parts
        share_out(team, random);
        for (int loop = 0; loop < kLoopsInTeam; ++loop) one_loop(team, random);
      }
      interrupt();
    });
  }
  for (std::thread& caller : callers) caller.join();
  std::printf("%d loops\n", kCallers * teams * kLoopsInTeam);
}
