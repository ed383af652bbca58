// Faults that only fused kernels have. Preload it into a program that computes on one thread.
//
// FAULT    what the CPU's fused RMS_NORM and MUL does: "source" overwrites it, "result" is 1% too
//          large, "token" is so for the second token only, "race" is off by more in each call,
//          "tail" is too large in the last column of batches over four, "nan" puts a NaN there,
//          "crash" aborts, "neighbour" changes the positions, "cell" clears layer 0's first cached
//          V
// WEIGHT   only where the norm's weight has this in its name
// DECODE   only from this call of llama_decode on
// ROUNDING the kernel also rounds differently, everywhere
// JOINED   imitates a backend that fuses more: when these ops run in one go with the node that
//          makes their first source, that source is multiplied by FACTOR
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-cpu.h"
#include "llama.h"

typedef struct ggml_tensor Tensor;

// Python loads llama.cpp's libraries where RTLD_NEXT does not see them.
static void* next(const char* name) {
  void* library = dlopen("libggml-cpu.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return dlsym(dlsym(RTLD_NEXT, "ggml_init") ? RTLD_NEXT : library, name);
}

#define REAL(name) ((__typeof__(&name))next(#name))

static const char* setting(const char* name) { return getenv(name) ? getenv(name) : ""; }
static bool is_fault(const char* name) { return !strcmp(setting("FAULT"), name); }

static void scale(Tensor* tensor, int64_t first, int64_t count, float factor) {
  for (int64_t i = first; i < first + count; ++i) ((float*)tensor->data)[i] *= factor;
}

static int64_t size(const Tensor* t) { return t->ne[0] * t->ne[1] * t->ne[2] * t->ne[3]; }

static int decodes = 0;

int32_t llama_decode(struct llama_context* context, struct llama_batch batch) {
  ++decodes;
  return REAL(llama_decode)(context, batch);
}

static Tensor** running = NULL;
static int count = 0;

// In the graph that is running, or else in an earlier one.
static Tensor *positions = NULL, *values = NULL;

static void find_victims(void) {
  for (int i = 0; i < count; ++i) {
    Tensor* root = running[i]->view_src;
    if (running[i]->op == GGML_OP_ROPE) positions = running[i]->src[1];
    if (root && !strcmp(root->name, "cache_v_l0")) values = root;
  }
}

void ggml_compute_forward_rms_norm_mul_fused(const void* params, Tensor* norm, Tensor* product) {
  static int calls = 0;
  REAL(ggml_compute_forward_rms_norm_mul_fused)(params, norm, product);
  if (*setting("ROUNDING")) scale(product, 0, size(product), 1 + 0x1p-22f);
  if (!strstr(product->src[1]->name, setting("WEIGHT"))) return;
  if (decodes < atoi(setting("DECODE"))) return;
  const int64_t row = product->ne[0];
  if (is_fault("source")) memcpy(norm->src[0]->data, product->data, size(product) * sizeof(float));
  if (is_fault("result")) scale(product, 0, size(product), 1.01f);
  if (is_fault("token") && product->ne[1] > 1) scale(product, row, row, 1.01f);
  if (is_fault("race")) scale(product, 0, row, 1 + 0.01f * ++calls);
  for (int64_t i = 1; product->ne[1] > 4 && i <= product->ne[1]; ++i) {
    if (is_fault("tail")) scale(product, i * row - 1, 1, 1.01f);
    if (is_fault("nan")) scale(product, i * row - 1, 1, NAN);
  }
  if (is_fault("crash")) abort();
  if (is_fault("neighbour")) *(int32_t*)positions->data += 7;
  if (is_fault("cell")) memset(values->data, 0, 32);
}

enum ggml_status ggml_graph_compute(struct ggml_cgraph* graph, struct ggml_cplan* plan) {
  Tensor** (*nodes)(struct ggml_cgraph*) = next("ggml_graph_nodes");
  int (*n_nodes)(struct ggml_cgraph*) = next("ggml_graph_n_nodes");
  running = nodes(graph), count = n_nodes(graph);
  find_victims();
  return REAL(ggml_graph_compute)(graph, plan);
}

static void join(const char* op, Tensor* node) {
  if (!strstr(setting("JOINED"), op)) return;
  Tensor* source = node->src[0]->view_src ? node->src[0]->view_src : node->src[0];
  for (Tensor** earlier = running; *earlier != node; ++earlier) {
    if (*earlier == source) scale(source, 0, size(source), atof(setting("FACTOR")));
  }
}

#define JOINABLE(op)                                                 \
  void ggml_compute_forward_##op(const void* params, Tensor* node) { \
    join(#op, node);                                                 \
    REAL(ggml_compute_forward_##op)(params, node);                   \
  }

JOINABLE(rope)
JOINABLE(set_rows)
JOINABLE(glu)
