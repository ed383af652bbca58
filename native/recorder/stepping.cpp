#include "stepping.h"

#include <malloc.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "evaluation.h"
#include "follower.h"
#include "requests.h"
#include "rerun.h"
#include "warmup.h"

namespace ggnb {
namespace {

constexpr int kFailed = -1;  // GGML_STATUS_FAILED

thread_local int depth = 0;
thread_local Clock::time_point resumed;  // when the scheduler last went on towards a node

// One call that computes a graph, recorded or not.
class Call {
 public:
  explicit Call(const Api& api) : api_(api) {
    if (depth++ > 0) return;
    Request::count_evaluation();
    if (!session_.active()) return;
    busy_.emplace(session_.options);
    if (!session_.await_follower(api)) return;
    warmup_ = is_warmup();
    session_.attempt(api, [&] { ordinal_ = session_.admit(warmup_); });
  }
  ~Call() {
    finish(kFailed);  // unless it is finished already, an exception is passing through
    --depth;
  }

  bool recorded() const { return ordinal_.has_value(); }

  void begin(Graph* graph, const Scheduler* scheduler, const BackendOf& backend_of) {
    session_.attempt(api_, [&] {
      Table table(api_, graph, session_.copies[scheduler], backend_of);
      evaluation_ =
          std::make_unique<Evaluation>(session_, api_, std::move(table), *ordinal_, warmup_);
      if (!session_.options.fused) return;
      rerun_ = Rerun::prepare(session_, api_, evaluation_->table(), evaluation_->record());
    });
  }

  // Null unless the evaluation is to be run again, undisturbed, once it has been stepped.
  Rerun* rerun() const { return rerun_.get(); }

  // Does nothing once recording has stopped.
  template <class Step>
  void with(Step&& step) {
    if (evaluation_) session_.attempt(api_, [&] { step(*evaluation_); });
  }

  bool stops_at(const Tensor* node) {
    bool stop = false;
    with([&](Evaluation& evaluation) { stop = evaluation.before(node); });
    return stop || (rerun_ && rerun_->computes(node));  // or else both runs might fuse it
  }

  // Calls the program's callback through `tell`, and says whether that changed the node.
  bool is_changed_by(const Tensor* node, const std::function<void()>& tell) {
    uint32_t before = 0, after = 0;
    with([&](Evaluation& evaluation) { before = after = evaluation.digest(node); });
    tell();
    with([&](Evaluation& evaluation) { after = evaluation.digest(node); });
    return after != before;
  }

  int finish(int status) {
    with([&](Evaluation& evaluation) { evaluation.finish(status); });
    if (!evaluation_) return status;
    const auto lock = session_.lock();
    rerun_.reset();
    evaluation_.reset();
    return status;
  }

 private:
  const Api& api_;
  Session& session_ = Session::get();
  std::optional<Busy> busy_;
  bool warmup_ = false;
  std::optional<uint64_t> ordinal_;
  std::unique_ptr<Evaluation> evaluation_;
  std::unique_ptr<Rerun> rerun_;
};

// While one of these lives, `handler` is the scheduler's eval callback in place of the program's.
class Callback {
 public:
  using Handler = std::function<bool(const Callback&, Tensor*, bool ask)>;

  // ggml has no getter for the callback, and a hook on its setter would miss calls made through
  // ctypes. So the program's is read from the two words that setting ours changes.
  Callback(const Api& api, Scheduler* scheduler, Handler handler)
      : api_(api), scheduler_(scheduler), handler_(std::move(handler)) {
    auto* words = reinterpret_cast<void**>(scheduler);
    const std::vector<void*> old(words, words + malloc_usable_size(scheduler) / sizeof(void*));
    api.ggml_backend_sched_set_eval_callback(scheduler, callback, this);
    for (size_t i = 0; i < old.size(); ++i) {
      if (words[i] == old[i]) continue;
      if (words[i] == this) their_data_ = old[i];
      if (words[i] != reinterpret_cast<void*>(callback)) continue;
      theirs_ = reinterpret_cast<EvalCallback>(old[i]);
      slot_ = &words[i];
    }
  }

  ~Callback() {
    if (slot_ && *slot_ != reinterpret_cast<void*>(callback)) return;  // the program set another
    api_.ggml_backend_sched_set_eval_callback(scheduler_, theirs_, their_data_);
  }

  bool program_has_one() const { return theirs_; }
  bool forward(Tensor* node, bool ask) const { return theirs_ && theirs_(node, ask, their_data_); }

 private:
  static bool callback(Tensor* node, bool ask, void* data) {
    const Callback& self = *static_cast<Callback*>(data);
    return self.handler_(self, node, ask);
  }

  const Api& api_;
  Scheduler* scheduler_;
  Handler handler_;
  void** slot_ = nullptr;
  EvalCallback theirs_ = nullptr;
  void* their_data_ = nullptr;
};

// The runs of one call to a scheduler.
class Scheduled {
 public:
  Scheduled(const Api& api, Scheduler* scheduler, Call& call, const std::function<int()>& compute)
      : api_(api), scheduler_(scheduler), call_(call), compute_(compute) {}

  // The program's callback takes part, unless it will have its turn in the undisturbed run.
  int stepped(Graph* graph) {
    bool they_asked = false;
    Callback callback(api_, scheduler_, [&](const Callback& program, Tensor* node, bool ask) {
      bool answer;
      if (ask) {
        if (graph) api_.ggml_backend_sched_synchronize(scheduler_);  // for the first copies
        const double waited = seconds_since(resumed);
        if (graph) begin(std::exchange(graph, nullptr));  // only now is it sure to be allocated
        call_.with([&](Evaluation& evaluation) { evaluation.waited(waited); });
        they_asked = !call_.rerun() && program.forward(node, true);
        if (program.program_has_one() && !call_.rerun()) {
          call_.with([](Evaluation& evaluation) { evaluation.after_callback(); });
        }
        answer = call_.stops_at(node) || they_asked;
      } else {
        answer = tell(they_asked ? &program : nullptr, node);
      }
      resumed = Clock::now();
      return answer;
    });
    api_.ggml_backend_sched_synchronize(scheduler_);  // an earlier graph may still be running
    resumed = Clock::now();
    return compute_();
  }

  int undisturbed() {
    std::optional<Callback> callback;
    callback.emplace(api_, scheduler_, [&](const Callback& program, Tensor* node, bool ask) {
      if (ask) return program.forward(node, true);
      bool go_on = true;
      const bool changed = call_.is_changed_by(node, [&] { go_on = program.forward(node, false); });
      call_.rerun()->program_stopped_at(node, changed || !go_on);
      return go_on;
    });
    if (!callback->program_has_one()) callback.reset();
    return compute_and_wait();
  }

  int stopping(const Stops& stops) {
    Callback callback(api_, scheduler_, [&](const Callback&, Tensor* node, bool ask) {
      if (ask) return stops.before(node);
      stops.after(node);
      return true;
    });
    return compute_and_wait();
  }

 private:
  void begin(Graph* graph) {
    call_.begin(graph, scheduler_, [&](Tensor* tensor) {
      Backend* backend = api_.ggml_backend_sched_get_tensor_backend(scheduler_, tensor);
      return backend ? std::optional(backend) : std::nullopt;
    });
  }

  // The node is saved first, because the program's callback may end it on seeing the node.
  bool tell(const Callback* program, Tensor* node) {
    call_.with([&](Evaluation& evaluation) { evaluation.after(node); });
    bool go_on = true;
    if (program && call_.is_changed_by(node, [&] { go_on = program->forward(node, false); })) {
      call_.with([&](Evaluation& evaluation) { evaluation.changed(node); });
    }
    return go_on;
  }

  int compute_and_wait() {
    const int status = compute_();
    api_.ggml_backend_sched_synchronize(scheduler_);
    return status;
  }

  const Api& api_;
  Scheduler* scheduler_;
  Call& call_;
  const std::function<int()>& compute_;
};

// Runs of a graph's nodes, as graphs. A backend fuses only nodes whose use counts it can look up,
// so where possible the run is put into a duplicate of the whole.
class Slicer {
 public:
  Slicer(const Api& api, Graph* graph)
      : api_(api), graph_(graph), known_(api.knows(graph)), context_(nullptr, api.ggml_free) {}

  Graph* slice(int first, int end) {
    const int nodes = api_.ggml_graph_n_nodes(graph_);
    if (end - first == nodes) return graph_;
    if (!part_) {
      const size_t size = known_ ? graph_->size : nodes;
      context_.reset(api_.ggml_init({api_.ggml_graph_overhead_custom(size, true), nullptr, true}));
      part_ = known_ ? api_.ggml_graph_dup(context_.get(), graph_, false)
                     : api_.ggml_new_graph_custom(context_.get(), size, false);
    }
    known_ ? void(part_->n_nodes = part_->n_leafs = 0) : api_.ggml_graph_clear(part_);
    for (int i = first; i < end; ++i) {
      api_.ggml_graph_add_node(part_, api_.ggml_graph_nodes(graph_)[i]);
    }
    return part_;
  }

 private:
  const Api& api_;
  Graph* graph_;
  bool known_;
  std::unique_ptr<Context, void (*)(Context*)> context_;
  Graph* part_ = nullptr;
};

}  // namespace

int compute_scheduled(const Api& api, Scheduler* scheduler, Graph* graph,
                      const std::function<int()>& compute) {
  Call call(api);
  if (!call.recorded()) return compute();
  Scheduled runs(api, scheduler, call, compute);
  int status = runs.stepped(graph);
  if (Rerun* rerun = call.rerun(); rerun && status == 0) {
    rerun->rewind();
    status = runs.undisturbed();
    rerun->conclude(status, [&](const Stops& stops) { return runs.stopping(stops); });
  }
  return call.finish(status);
}

int compute_directly(const Api& api, Backend* backend, Graph* graph,
                     const std::function<int(Graph*)>& compute) {
  Call call(api);
  if (!call.recorded() || api.ggml_graph_n_nodes(graph) == 0) return compute(graph);
  auto synchronize = [&] { backend ? api.ggml_backend_synchronize(backend) : void(); };
  synchronize();  // inputs may have been set asynchronously
  call.begin(graph, nullptr, [&](Tensor*) { return backend; });
  Slicer slicer(api, graph);
  if (api.ggml_graph_n_nodes(graph) > 1) slicer.slice(0, 0);  // not in the first node's time
  const Run run = [&](const Stops& stops) {
    const int nodes = api.ggml_graph_n_nodes(graph);
    int status = 0;
    for (int first = 0, i = 0; i < nodes && status == 0; ++i) {
      Tensor* node = api.ggml_graph_nodes(graph)[i];
      if (!stops.before(node) && i + 1 < nodes) continue;
      status = compute(slicer.slice(std::exchange(first, i + 1), i + 1));
      synchronize();
      if (status == 0) stops.after(node);
    }
    return status;
  };
  auto save = [&](Tensor* node) {
    call.with([&](Evaluation& evaluation) { evaluation.after(node); });
  };
  int status = run({[&](Tensor* node) { return call.stops_at(node); }, save});
  if (Rerun* rerun = call.rerun(); rerun && status == 0) {
    rerun->rewind();
    status = compute(graph);
    synchronize();
    rerun->conclude(status, run);
  }
  return call.finish(status);
}

bool allocate_scheduled(const Api& api, Scheduler* scheduler, Graph* graph,
                        const std::function<bool()>& allocate) {
  Session& session = Session::get();
  std::vector<std::pair<Tensor**, Tensor*>> slots;
  session.attempt(api, [&] {
    for (int i = 0; i < api.ggml_graph_n_nodes(graph); ++i) {
      for (Tensor*& source : api.ggml_graph_nodes(graph)[i]->src) {
        if (source) slots.emplace_back(&source, source);
      }
    }
  });
  const bool allocated = allocate();
  session.attempt(api, [&] {
    Copies& copies = session.copies[scheduler] = {};
    for (const auto& [slot, original] : slots) {
      if (*slot != original) copies[*slot] = original;
    }
  });
  resumed = Clock::now();
  return allocated;
}

}  // namespace ggnb
