#include "stepping.h"

#include <malloc.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "evaluation.h"
#include "warmup.h"

namespace ggnb {
namespace {

constexpr int kFailed = -1;  // GGML_STATUS_FAILED

thread_local int depth = 0;

// One call that computes a graph, recorded or not.
class Call {
 public:
  explicit Call(const Api& api) : api_(api) {
    if (depth++ > 0 || !session_.active() || !session_.await_follower(api)) return;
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
    });
  }

  // Does nothing once recording has stopped.
  template <class Step>
  void with(Step&& step) {
    if (evaluation_) session_.attempt(api_, [&] { step(*evaluation_); });
  }

  bool stops_at(const Tensor* node) {
    bool stop = false;
    with([&](Evaluation& evaluation) { stop = evaluation.before(node); });
    return stop;
  }

  int finish(int status) {
    with([&](Evaluation& evaluation) { evaluation.finish(status); });
    evaluation_.reset();
    return status;
  }

 private:
  const Api& api_;
  Session& session_ = Session::get();
  bool warmup_ = false;
  std::optional<uint64_t> ordinal_;
  std::unique_ptr<Evaluation> evaluation_;
};

// The scheduler's eval callback for one call, chained to the program's own.
class Chain {
 public:
  // ggml has no getter for the callback, and a hook on its setter would miss calls made through
  // ctypes. So the program's is read from the two words that setting ours changes.
  Chain(const Api& api, Scheduler* scheduler, Graph* graph, Call& call)
      : api_(api), scheduler_(scheduler), graph_(graph), call_(call) {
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

  ~Chain() {
    if (slot_ && *slot_ != reinterpret_cast<void*>(callback)) return;  // the program set another
    api_.ggml_backend_sched_set_eval_callback(scheduler_, theirs_, their_data_);
  }

 private:
  static bool callback(Tensor* node, bool ask, void* self) {
    return ask ? static_cast<Chain*>(self)->ask(node) : static_cast<Chain*>(self)->tell(node);
  }

  bool ask(Tensor* node) {
    if (Graph* graph = std::exchange(graph_, nullptr)) {  // only now is it sure to be allocated
      call_.begin(graph, scheduler_, [&](Tensor* tensor) {
        Backend* backend = api_.ggml_backend_sched_get_tensor_backend(scheduler_, tensor);
        return backend ? api_.ggml_backend_name(backend) : nullptr;
      });
    }
    they_asked_ = theirs_ && theirs_(node, true, their_data_);
    return call_.stops_at(node) || they_asked_;
  }

  // The node is saved first, because their callback may end the program on seeing it.
  bool tell(Tensor* node) {
    call_.with([&](Evaluation& evaluation) { evaluation.after(node); });
    if (!they_asked_) return true;
    uint32_t digest = 0;
    call_.with([&](Evaluation& evaluation) { digest = evaluation.digest(node); });
    const bool go_on = theirs_(node, false, their_data_);
    call_.with([&](Evaluation& evaluation) {
      if (evaluation.digest(node) != digest) evaluation.changed(node);
    });
    return go_on;
  }

  const Api& api_;
  Scheduler* scheduler_;
  Graph* graph_;
  Call& call_;
  void** slot_ = nullptr;
  EvalCallback theirs_ = nullptr;
  void* their_data_ = nullptr;
  bool they_asked_ = false;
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
  Chain chain(api, scheduler, graph, call);
  return call.finish(compute());
}

int compute_directly(const Api& api, Backend* backend, Graph* graph,
                     const std::function<int(Graph*)>& compute) {
  Call call(api);
  if (!call.recorded() || api.ggml_graph_n_nodes(graph) == 0) return compute(graph);
  auto synchronize = [&] { backend ? api.ggml_backend_synchronize(backend) : void(); };
  synchronize();  // inputs may have been set asynchronously
  call.begin(graph, nullptr,
             [&](Tensor*) { return backend ? api.ggml_backend_name(backend) : "CPU"; });
  Slicer slicer(api, graph);
  const int nodes = api.ggml_graph_n_nodes(graph);
  int status = 0;
  for (int first = 0, i = 0; i < nodes && status == 0; ++i) {
    Tensor* node = api.ggml_graph_nodes(graph)[i];
    if (!call.stops_at(node) && i + 1 < nodes) continue;
    status = compute(slicer.slice(std::exchange(first, i + 1), i + 1));
    synchronize();
    if (status == 0) call.with([&](Evaluation& evaluation) { evaluation.after(node); });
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
  return allocated;
}

}  // namespace ggnb
