// Evaluates a graph three times. It has a norm that the CPU fuses, a state that is added to, a
// cache, and an optimiser's step. Usage: stateful INTERFACE [watch|change|cancel|custom]
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"
#include "ggml.h"

typedef struct ggml_context Context;
typedef struct ggml_tensor Tensor;

enum { kWidth = 8 };

static const char *interface = "", *extra = "";

static bool is(const char* word) { return !strcmp(interface, word) || !strcmp(extra, word); }

// These two take the place of ggml's own, to make two CPU backends look like separate devices.
static bool separate = false;
bool ggml_backend_supports_buft(ggml_backend_t backend, ggml_backend_buffer_type_t type) {
  bool (*real)(void*, void*) = dlsym(RTLD_NEXT, "ggml_backend_supports_buft");
  return !separate && real(backend, type);
}
bool ggml_backend_buft_is_host(ggml_backend_buffer_type_t type) {
  bool (*real)(void*) = dlsym(RTLD_NEXT, "ggml_backend_buft_is_host");
  return !separate && real(type);
}

static Tensor* leaf(Context* ctx, const char* name, int64_t n0, int64_t n1) {
  return ggml_set_name(ggml_new_tensor_2d(ctx, GGML_TYPE_F32, n0, n1), name);
}

static void ramp(Tensor* tensor, float first, float step) {
  for (int i = 0; i < ggml_nelements(tensor); ++i) ((float*)tensor->data)[i] = first + i * step;
}

static void print(Tensor* tensor) {
  for (int i = 0; i < ggml_nelements(tensor); ++i) printf("%a ", ((float*)tensor->data)[i]);
  puts(tensor->name);
}

static bool watch(Tensor* node, bool ask, void* unused) {
  printf("%s %s\n", ask ? "ask" : "tell", node->name);
  if (ask) return !strcmp(node->name, "residual");
  print(node);
  if (is("change")) ramp(node, 100, 1);
  return !is("cancel");
}

static void announce(Tensor* to, const Tensor* from, int thread, int threads, void* unused) {
  memmove(to->data, from->data, ggml_nbytes(to));
  puts("a side effect");
}

int main(int count, char** words) {
  interface = words[1], extra = count > 2 ? words[2] : "";
  const bool scheduled = is("scheduler") || is("devices"), backed = scheduled || is("backend");
  Context* lasting = ggml_init((struct ggml_init_params){1 << 20, NULL, backed});
  Context* ctx = ggml_init((struct ggml_init_params){1 << 20, NULL, backed});
  Tensor *w = leaf(lasting, "w", kWidth, 1), *state = leaf(lasting, "state", kWidth, 1);
  Tensor *m = leaf(lasting, "m", kWidth, 1), *v = leaf(lasting, "v", kWidth, 1);
  Tensor *rates = leaf(lasting, "rates", 7, 1), *cache = leaf(lasting, "cache", kWidth, 6);
  Tensor* x = leaf(ctx, "x", kWidth, 2);
  Tensor* rows = ggml_set_name(ggml_new_tensor_1d(ctx, GGML_TYPE_I64, 2), "rows");
  ggml_set_input(x), ggml_set_input(rows), ggml_set_param(w);

  Tensor* square = ggml_set_name(ggml_sqr(ctx, x), "square");
  Tensor* norm = ggml_set_name(ggml_rms_norm(ctx, square, 1e-5f), "norm");
  Tensor* scaled = ggml_set_name(ggml_mul(ctx, norm, w), "scaled");
  Tensor* residual = ggml_set_name(ggml_add(ctx, scaled, square), "residual");
  if (is("custom")) residual = ggml_map_custom1(ctx, residual, announce, 1, NULL);
  Tensor* put = ggml_set_name(ggml_set_rows(ctx, cache, residual, rows), "put");
  Tensor* sum = ggml_add_inplace(ctx, state, ggml_view_1d(ctx, residual, kWidth, 0));
  Tensor* out = ggml_set_name(ggml_sin(ctx, ggml_set_name(sum, "sum")), "out");
  ggml_set_output(out);
  struct ggml_cgraph* graph = ggml_new_graph(ctx);
  ggml_build_forward_expand(graph, w);  // a parameter is a node, and must not part the two
  ggml_build_forward_expand(graph, put);
  ggml_build_forward_expand(graph, ggml_opt_step_adamw(ctx, w, out, m, v, rates));

  ggml_backend_t cpus[] = {ggml_backend_cpu_init(), ggml_backend_cpu_init()};
  for (int i = 0; i < 2; ++i) ggml_backend_cpu_set_n_threads(cpus[i], 1);
  ggml_backend_sched_t scheduler = ggml_backend_sched_new(cpus, NULL, 2, 2048, false, false);
  if (backed) ggml_backend_alloc_ctx_tensors(lasting, cpus[0]);
  if (is("backend")) {
    ggml_gallocr_alloc_graph(ggml_gallocr_new(ggml_backend_cpu_buffer_type()), graph);
  }
  if (is("devices")) {
    for (Tensor* t = ggml_get_first_tensor(lasting); t; t = ggml_get_next_tensor(lasting, t)) {
      ggml_backend_sched_set_tensor_backend(scheduler, t, cpus[0]);
    }
    for (Tensor* t = ggml_get_first_tensor(ctx); t; t = ggml_get_next_tensor(ctx, t)) {
      const bool apart = t == x || t == rows || t == square;
      ggml_backend_sched_set_tensor_backend(scheduler, t, cpus[apart]);
    }
    separate = true;
  }
  if (is("watch") || is("change") || is("cancel")) {
    ggml_backend_sched_set_eval_callback(scheduler, watch, NULL);
  }
  if (scheduled) ggml_backend_sched_alloc_graph(scheduler, graph);

  ramp(w, 1, 0.25f), ramp(state, 0, 0), ramp(m, 0, 0), ramp(v, 0, 0), ramp(cache, 0, 0);
  memcpy(rates->data, (float[]){0.1f, 0.9f, 0.999f, 1e-8f, 0, 1, 1}, ggml_nbytes(rates));
  for (int64_t i = 0; i < 3; ++i) {
    ramp(x, i + 1, 0.125f);
    memcpy(rows->data, (int64_t[]){i, i + 3}, ggml_nbytes(rows));
    if (scheduled) ggml_backend_sched_graph_compute(scheduler, graph);
    if (is("backend")) ggml_backend_graph_compute(cpus[0], graph);
    if (is("context")) ggml_graph_compute_with_ctx(ctx, graph, 1);
    if (!is("cancel")) print(out);
    print(w), print(m), print(v), print(state), print(cache);
  }
}
