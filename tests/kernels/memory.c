// Small graphs whose tensors lie where they should not. Usage: memory SCENARIO
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"
#include "ggml.h"

typedef struct ggml_tensor Tensor;

static struct ggml_context* ctx;
static const char* scenario;

static bool is(const char* name) { return !strcmp(scenario, name); }

static struct ggml_context* context(bool no_alloc) {
  return ggml_init((struct ggml_init_params){64 << 20, NULL, no_alloc});
}

static void fill(Tensor* tensor) {
  for (int64_t i = 0; i < ggml_nelements(tensor); ++i) {
    ((float*)tensor->data)[i] = 1 + rand() % 999 / 1000.0f;
  }
}

static Tensor* leaf(const char* name, int64_t n0, int64_t n1) {
  Tensor* tensor = ggml_set_name(ggml_new_tensor_2d(ctx, GGML_TYPE_F32, n0, n1), name);
  if (tensor->data) fill(tensor);
  return tensor;
}

static struct ggml_cgraph* graph_of(Tensor* output) {
  struct ggml_cgraph* graph = ggml_new_graph(ctx);
  ggml_build_forward_expand(graph, ggml_set_name(output, "out"));
  return graph;
}

static void compute(Tensor* output) { ggml_graph_compute_with_ctx(ctx, graph_of(output), 1); }

static void overlaps(void) {
  Tensor *x = ggml_set_name(ggml_sqr(ctx, leaf("x", 16, 16)), "square"), *y = leaf("y", 16, 16);
  Tensor* top = ggml_view_2d(ctx, x, 16, 8, x->nb[1], 0);
  Tensor* evens = ggml_view_2d(ctx, x, 16, 8, 2 * x->nb[1], 0);
  Tensor* odds = ggml_view_2d(ctx, x, 16, 8, 2 * x->nb[1], x->nb[1]);
  Tensor* rest = ggml_view_2d(ctx, x, 16, 8, x->nb[1], x->nb[1]);
  if (is("interleaved")) return compute(ggml_cpy(ctx, evens, odds));
  Tensor* out = is("product")    ? ggml_mul_mat(ctx, x, y)
                : is("gradient") ? ggml_rms_norm_back(ctx, x, y, 1e-5f)
                : is("ahead")    ? ggml_neg(ctx, top)
                : is("behind")   ? ggml_neg(ctx, rest)
                                 : ggml_rms_norm(ctx, x, 1e-5f);
  out->data = is("ahead") ? rest->data : x->data;
  compute(out);
}

// A result in the memory of a tensor that is still needed.
static void reused(void) {
  const int64_t rows = is("reused large") ? 1 << 15 : 2;
  Tensor* early = ggml_set_name(ggml_sqr(ctx, leaf("x", 16, rows)), "early");
  Tensor* late = ggml_set_name(ggml_neg(ctx, leaf("y", 16, 1)), "late");
  late->data = early->data;
  compute(ggml_add(ctx, early, ggml_scale(ctx, late, 2)));
}

static void views(void) {
  Tensor* x = is("split") || is("misaligned") ? ggml_cast(ctx, leaf("x", 64, 4), GGML_TYPE_Q8_0)
                                              : ggml_sqr(ctx, leaf("x", 64, 4));
  Tensor* view = ggml_set_name(ggml_view_2d(ctx, x, 32, 2, x->nb[1], 0), "view");
  Tensor* out = ggml_cast(ctx, view, GGML_TYPE_F32);
  if (is("beyond")) view->nb[1] = 4 * x->nb[1];
  if (is("wild")) view->nb[1] = 1ull << 46;
  if (is("before")) view->view_offs = -64, view->data = (char*)x->data - 64;
  if (is("misaligned")) view->view_offs = 17, view->data = (char*)x->data + 17;
  if (is("split")) view->ne[0] = 16, view->ne[1] = 4;
  compute(out);
}

static void overhang(void) {
  static float memory[256] __attribute__((aligned(64)));
  Tensor* x = leaf("view", 64, 2);
  x->buffer = ggml_backend_cpu_buffer_from_ptr(memory, 256), x->data = memory;
  compute(ggml_neg(ctx, x));
}

static bool edit(Tensor* node, bool ask, void* other) {
  if (strcmp(node->name, "second")) return !ask;
  if (!ask) fill(node), fill(other);
  return true;
}

static void callback(void) {
  ctx = context(true);
  ggml_backend_t cpu = ggml_backend_cpu_init();
  ggml_backend_sched_t scheduler = ggml_backend_sched_new(&cpu, NULL, 1, 2048, false, false);
  Tensor *x = leaf("x", 8, 1), *first = ggml_set_name(ggml_sqr(ctx, x), "first");
  ggml_set_input(x);
  Tensor* second = ggml_set_name(ggml_neg(ctx, first), "second");
  struct ggml_cgraph* graph = graph_of(ggml_add(ctx, first, second));
  ggml_backend_sched_set_eval_callback(scheduler, edit, first);
  ggml_backend_sched_alloc_graph(scheduler, graph);
  fill(x);
  ggml_backend_sched_graph_compute(scheduler, graph);
}

int main(int count, char** words) {
  ctx = context(false), scenario = words[1];
  if (is("callback")) return callback(), 0;
  if (is("overhang")) return overhang(), 0;
  if (strstr(scenario, "reused")) return reused(), 0;
  strstr("beyond wild before misaligned split", scenario) ? views() : overlaps();
}
