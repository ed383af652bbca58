// The hooks on computing, and on llama.cpp's requests.
#include <utility>
#include <vector>

#include "hook.h"
#include "requests.h"
#include "session.h"
#include "stepping.h"
#include "warmup.h"

using namespace ggnb;

// The synchronous functions call the asynchronous ones, but a library linked with -Bsymbolic
// does so without the loader.

HOOK int ggml_backend_sched_graph_compute(Scheduler* scheduler, Graph* graph) {
  RESOLVE(ggml_backend_sched_graph_compute);
  return compute_scheduled(api, scheduler, graph, [&] { return real(scheduler, graph); });
}

HOOK int ggml_backend_sched_graph_compute_async(Scheduler* scheduler, Graph* graph) {
  RESOLVE(ggml_backend_sched_graph_compute_async);
  return compute_scheduled(api, scheduler, graph, [&] { return real(scheduler, graph); });
}

HOOK bool ggml_backend_sched_alloc_graph(Scheduler* scheduler, Graph* graph) {
  RESOLVE(ggml_backend_sched_alloc_graph);
  return allocate_scheduled(api, scheduler, graph, [&] { return real(scheduler, graph); });
}

HOOK int ggml_backend_graph_compute(Backend* backend, Graph* graph) {
  RESOLVE(ggml_backend_graph_compute);
  return compute_directly(api, backend, graph, [&](Graph* part) { return real(backend, part); });
}

HOOK int ggml_backend_graph_compute_async(Backend* backend, Graph* graph) {
  RESOLVE(ggml_backend_graph_compute_async);
  return compute_directly(api, backend, graph, [&](Graph* part) { return real(backend, part); });
}

HOOK int ggml_graph_compute(Graph* graph, Plan* plan) {
  RESOLVE(ggml_graph_compute);
  return compute_directly(api, nullptr, graph, [&](Graph* part) { return real(part, plan); });
}

// The real one takes its work buffer from `context`, which has no room for one at every step.
HOOK int ggml_graph_compute_with_ctx(Context* context, Graph* graph, int threads) {
  RESOLVE(ggml_graph_compute_with_ctx);
  std::optional<Plan> plan;
  std::vector<uint8_t> work;
  bool has_room = true;
  return compute_directly(api, nullptr, graph, [&](Graph* part) {
    if (part == graph && std::exchange(has_room, false)) return real(context, graph, threads);
    if (!plan) {
      void* make_plan = resolve("ggml_graph_plan", target.function).function;
      plan = reinterpret_cast<Plan (*)(Graph*, int, void*)>(make_plan)(graph, threads, nullptr);
      work.resize(plan->work_size);
      plan->work_data = work.data();
    }
    void* compute = resolve("ggml_graph_compute", target.function).function;
    return reinterpret_cast<int (*)(Graph*, Plan*)>(compute)(part, &*plan);
  });
}

HOOK void llama_set_warmup(void* context, bool on) {
  RESOLVE(llama_set_warmup);
  set_warmup(on);
  real(context, on);
}

HOOK int32_t llama_decode(void* context, Batch batch) {
  RESOLVE(llama_decode);
  const Request request(target.function, context, batch);
  return real(context, batch);
}

HOOK void llama_memory_seq_cp(void* memory, int32_t from, int32_t to, int32_t start, int32_t end) {
  RESOLVE(llama_memory_seq_cp);
  sequence_copied(memory, from, to);
  real(memory, from, to, start, end);
}

HOOK size_t llama_state_set_data(void* context, const uint8_t* data, size_t size) {
  RESOLVE(llama_state_set_data);
  state_restored(-1);
  return real(context, data, size);
}

HOOK bool llama_state_load_file(void* context, const char* path, int32_t* tokens, size_t room,
                                size_t* count) {
  RESOLVE(llama_state_load_file);
  state_restored(-1);
  return real(context, path, tokens, room, count);
}

HOOK size_t llama_state_seq_set_data(void* context, const uint8_t* data, size_t size, int32_t to) {
  RESOLVE(llama_state_seq_set_data);
  state_restored(to);
  return real(context, data, size, to);
}

HOOK size_t llama_state_seq_set_data_ext(void* context, const uint8_t* data, size_t size,
                                         int32_t to, uint32_t flags) {
  RESOLVE(llama_state_seq_set_data_ext);
  state_restored(to);
  return real(context, data, size, to, flags);
}

HOOK size_t llama_state_seq_load_file(void* context, const char* path, int32_t to, int32_t* tokens,
                                      size_t room, size_t* count) {
  RESOLVE(llama_state_seq_load_file);
  state_restored(to);
  return real(context, path, to, tokens, room, count);
}
