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
    file.append_last_note(Json().open('{').field("stopped", reason).close('}').text());
  } catch (const std::exception&) {
    // A full disk has no room even for that. The file shows that it is cut off.
  }
}

bool Session::await_follower(const Api& api) {
  if (options.pace.empty()) return true;
  Extent extent;
  if (!attempt(api, [&] { extent = file.extent(); })) return false;
  const Follower follower = ggnb::await_follower(options, extent);
  if (follower == Follower::kGone && options.is_temporary()) {
    attempt(api, [&] { stop(kFollowerGone); });  // or the file would grow for nobody
    return false;
  }
  return follower != Follower::kClosed;
}

std::optional<uint64_t> Session::admit(bool warmup) {
  const uint64_t number = evaluations_++, before = number - warmups_;
  warmups_ += warmup;
  auto is_past = [&](const Progression& chosen) { return number + 1 >= chosen.stop; };
  has_all_ = evaluations_ - warmups_ >= options.first ||
             (options.evaluations &&
              std::all_of(options.evaluations->begin(), options.evaluations->end(), is_past));
  if (before >= options.first) return {};
  if (options.evaluations && !contains(*options.evaluations, number)) return {};
  return number;
}

uint64_t Session::begin_evaluation(const std::string& graph, bool warmup,
                                   const std::string& details) {
  File::Turn turn(file);  // or another process might put the graph out of reach meanwhile
  origins.ask_for_lines(file);
  return file.begin_evaluation(graph_record(graph), warmup, details);
}

uint64_t Session::graph_record(const std::string& payload) {
  for (const auto& [recent, record] : recent_graphs_) {
    if (file.reaches(record) && recent == payload) return record;
  }
  recent_graphs_.emplace_front(payload, file.append("GRPH", {payload}));
  if (recent_graphs_.size() > kRecentGraphs) recent_graphs_.pop_back();
  return recent_graphs_.front().second;
}

}  // namespace ggnb
