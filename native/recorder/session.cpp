#include "session.h"

#include <pthread.h>

#include <new>

namespace ggnb {
namespace {

constexpr size_t kRecentGraphs = 8;

// The options are read before the program can change its environment. No file is opened yet.
__attribute__((constructor)) void start() { Session::get(); }

}  // namespace

Session& Session::get() {
  static Session* session = new Session;  // never destroyed: threads may compute during exit
  return *session;
}

Session::Session() {
  pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                 [] { new (&get().mutex_) std::recursive_mutex; });
}

void Session::stop(const char* reason) {
  active_ = false;
  try {
    file.append("NOTE", {Json().open('{').field("stopped", reason).close('}').text()});
  } catch (const std::exception&) {
    // A full disk has no room even for that. The file shows that it is cut off.
  }
}

std::optional<uint64_t> Session::admit(bool warmup) {
  const uint64_t number = evaluations_++, before = number - warmups_;
  warmups_ += warmup;
  if (before >= options.first) return {};
  if (options.evaluations && !contains(*options.evaluations, number)) return {};
  return number;
}

uint64_t Session::graph_record(const std::string& payload) {
  for (const auto& [recent, record] : recent_graphs_) {
    if (recent == payload) return record;
  }
  recent_graphs_.emplace_front(payload, file.append("GRPH", {payload}));
  if (recent_graphs_.size() > kRecentGraphs) recent_graphs_.pop_back();
  return recent_graphs_.front().second;
}

}  // namespace ggnb
