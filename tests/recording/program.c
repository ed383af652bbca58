// A small ggml program with one scenario for each thing that a recorder can get wrong.
// Usage: program SCENARIO [ARGUMENT]
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"
#include "ggml.h"
#include "gguf.h"

typedef struct ggml_context Context;
typedef struct ggml_tensor Tensor;
typedef struct ggml_cgraph Graph;

static const char* argument = "";

static Context* context(bool no_alloc) {
  return ggml_init((struct ggml_init_params){32 << 20, NULL, no_alloc});
}

static Tensor* leaf(Context* ctx, const char* name, enum ggml_type type, int64_t n0, int64_t n1) {
  return ggml_set_name(ggml_new_tensor_2d(ctx, type, n0, n1), name);
}

static void put(Tensor* tensor, const void* data) {
  if (tensor->buffer) {
    ggml_backend_tensor_set(tensor, data, 0, ggml_nbytes(tensor));
  } else {
    memcpy(tensor->data, data, ggml_nbytes(tensor));
  }
}

// Sets element i to first + i * step.
static Tensor* ramp(Tensor* tensor, float first, float step) {
  float* values = malloc(ggml_nbytes(tensor));
  for (int64_t i = 0; i < ggml_nelements(tensor); ++i) values[i] = first + i * step;
  put(tensor, values);
  free(values);
  return tensor;
}

static Graph* graph_of(Context* ctx, Tensor* output) {
  Graph* graph = ggml_new_graph(ctx);
  ggml_build_forward_expand(graph, output);
  return graph;
}

static void compute(Graph* graph) {
  struct ggml_cplan plan = ggml_graph_plan(graph, 1, NULL);
  plan.work_data = malloc(plan.work_size + 1);
  ggml_graph_compute(graph, &plan);
  free(plan.work_data);
}

static void print(Tensor* tensor) {
  for (int64_t i = 0; i < ggml_nelements(tensor); ++i) printf("%.9g ", ((float*)tensor->data)[i]);
  puts("");
}

static void copy_op(Tensor* to, const Tensor* from, int thread, int threads, void* action) {
  memcpy(to->data, from->data, ggml_nbytes(to));
  if (action) ((void (*)(Tensor*))action)(to);
}

// One graph of awkward things, through the interface that the argument names.
static void mixed(void) {
  const bool backed = !strcmp(argument, "backend") || !strcmp(argument, "scheduler");
  Context *leaves = context(backed), *ctx = context(backed);
  Tensor* x = leaf(leaves, "x", GGML_TYPE_F32, 4, 2);
  Tensor* w = leaf(leaves, "w \"<b>\\\n\xff", GGML_TYPE_F32, 4, 4);
  Tensor* state = leaf(leaves, "state", GGML_TYPE_F32, 4, 2);
  Tensor* cache = leaf(leaves, "cache", GGML_TYPE_F32, 4, 1 << 16);
  Tensor* rows = leaf(leaves, "rows", GGML_TYPE_I64, 2, 1);
  Tensor* none = leaf(leaves, "none", GGML_TYPE_I32, 0, 1);
  Tensor* sinks = leaf(leaves, "sinks", GGML_TYPE_F32, 1, 1);

  Tensor* early = ggml_set_name(ggml_view_2d(ctx, cache, 4, 4, cache->nb[1], 0), "early");
  Graph* graph = graph_of(ctx, early);
  Tensor* product = ggml_set_name(ggml_mul_mat(ctx, w, x), "product");
  ggml_build_forward_expand(graph, ggml_set_name(ggml_set_rows(ctx, cache, product, rows), "put"));
  ggml_build_forward_expand(graph, ggml_set_name(ggml_get_rows(ctx, w, none), "empty"));
  Tensor* sum = ggml_set_name(ggml_add_inplace(ctx, state, x), "sum");
  Tensor* half = ggml_set_name(ggml_cast(ctx, sum, GGML_TYPE_F16), "half");
  Tensor* soft = ggml_soft_max(ctx, ggml_scale(ctx, ggml_cast(ctx, half, GGML_TYPE_F32), 0.5f));
  ggml_soft_max_add_sinks(ggml_set_name(soft, "soft"), sinks);
  Tensor* custom = ggml_set_name(ggml_map_custom1(ctx, soft, copy_op, 1, NULL), "custom");
  Tensor* out = ggml_set_name(ggml_mul_mat(ctx, early, custom), "out");
  ggml_build_forward_expand(graph, out);

  ggml_backend_t cpu = ggml_backend_cpu_init();
  ggml_backend_sched_t scheduler = ggml_backend_sched_new(&cpu, NULL, 1, 2048, false, false);
  if (backed) ggml_backend_alloc_ctx_tensors(leaves, cpu);
  if (!strcmp(argument, "backend")) {
    ggml_gallocr_alloc_graph(ggml_gallocr_new(ggml_backend_cpu_buffer_type()), graph);
  }
  ramp(w, -1, 0.125f), ramp(state, 0, 0), ramp(cache, 0, 0), ramp(sinks, 0.5f, 0);
  for (int64_t i = 0; i < 2; ++i) {
    ramp(x, i, 0.25f);
    put(rows, (int64_t[]){2 * i + 1, 2 * i});
    if (!strcmp(argument, "context")) ggml_graph_compute_with_ctx(ctx, graph, 2);
    if (!strcmp(argument, "plan")) compute(graph);
    if (!strcmp(argument, "backend")) ggml_backend_graph_compute(cpu, graph);
    if (!strcmp(argument, "scheduler")) ggml_backend_sched_graph_compute(scheduler, graph);
    print(out);
  }
}

// x + 1 + 1 + …, where x is `first` throughout. Each node first calls `action`.
static Graph* chain(Context* ctx, int length, int width, float first, void (*action)(Tensor*)) {
  Tensor* node = ramp(leaf(ctx, "x", GGML_TYPE_F32, width, 1), first, 0);
  for (int i = 0; i < length; ++i) {
    node =
        i % 2 ? ggml_scale_bias(ctx, node, 1, 1) : ggml_map_custom1(ctx, node, copy_op, 1, action);
    ggml_format_name(node, "step-%d", i);
  }
  return graph_of(ctx, node);
}

static void announce(Tensor* node) { dprintf(1, "%s\n", node->name); }

static void die_at_step_4(Tensor* node) {
  if (!strcmp(node->name, "step-4")) raise(atoi(argument));
}

static void crash(void) {
  compute(chain(context(false), 8, 4, 0, NULL));
  compute(chain(context(false), 8, 4, 1, die_at_step_4));
}

static void repeat(int count, int width, void (*action)(Tensor*)) {
  Context* ctx = context(false);
  Graph* graph = chain(ctx, 8, width, 0, action);
  for (int i = 0; i < count; ++i) ramp(ggml_get_tensor(ctx, "x"), i, 0), compute(graph);
}

static void loop(void) { repeat(atoi(argument), 4, NULL), puts("done"); }
static void announced(void) { repeat(atoi(argument), 1 << 14, announce); }

static void* work(void* first) {
  for (int i = 0; i < 20; ++i) {
    Context* ctx = context(false);
    compute(chain(ctx, 8, 64, (intptr_t)first + i, NULL));
    ggml_free(ctx);
  }
  return NULL;
}

// Two threads in each of two processes, after a first evaluation that opened the file.
static void crowd(void) {
  work((void*)0);
  const pid_t child = fork();
  pthread_t thread;
  pthread_create(&thread, NULL, work, (void*)(intptr_t)(child ? 20 : 40));
  work((void*)(intptr_t)(child ? 60 : 80));
  pthread_join(thread, NULL);
  if (child) wait(NULL);
}

// As a daemon does, closes every descriptor; then opens its own file under their numbers.
static void daemon_like(void) {
  repeat(1, 4, NULL);
  for (int fd = 3; fd < 64; ++fd) close(fd);
  for (int fd = 3; fd < 16; ++fd) open(argument, O_RDWR | O_CREAT, 0600);
  repeat(1, 4, NULL);
}

// A mask's -inf in every evaluation, and the value in the argument from the fourth on.
static void overflow(void) {
  Context* ctx = context(false);
  Tensor* x = leaf(ctx, "x", GGML_TYPE_F32, 4, 1);
  Tensor* mask = leaf(ctx, "mask", GGML_TYPE_F32, 4, 1);
  put(mask, (float[]){0, 0, 0, -INFINITY});
  Tensor* half = ggml_set_name(ggml_cast(ctx, ggml_scale(ctx, x, 2), GGML_TYPE_F16), "half");
  Tensor* masked =
      ggml_set_name(ggml_add(ctx, ggml_cast(ctx, half, GGML_TYPE_F32), mask), "masked");
  Graph* graph = graph_of(ctx, ggml_set_name(ggml_soft_max(ctx, masked), "out"));
  for (int i = 0; i < 6; ++i) {
    put(x, (float[]){i, i < 3 ? 0 : atof(argument), 0.5f, 1});
    compute(graph);
  }
}

// Like a generation: an embedded weight, and a cache that gains a row each time. The argument is
// "evaluations,the one that overflows,whether to wait for ever afterwards".
static void stream(void) {
  int count, bad, server;
  sscanf(argument, "%d,%d,%d", &count, &bad, &server);
  Context *weights = context(true), *ctx = context(false);
  Tensor* w = leaf(weights, "w", GGML_TYPE_F32, 8, 8);
  ggml_backend_buffer_set_usage(
      ggml_backend_alloc_ctx_tensors_from_buft(weights, ggml_backend_cpu_buffer_type()),
      GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
  ramp(w, -1, 0.03125f);
  Tensor* cache = ramp(leaf(ctx, "cache", GGML_TYPE_F32, 8, 1 << 13), 1, 1e-5f);
  Tensor *x = leaf(ctx, "x", GGML_TYPE_F32, 8, 1), *row = leaf(ctx, "row", GGML_TYPE_I64, 1, 1);
  Tensor* written = ggml_set_rows(ctx, cache, ggml_mul_mat(ctx, w, x), row);
  Tensor* factor = leaf(ctx, "factor", GGML_TYPE_F32, 1, 1);
  Tensor* sum = ggml_set_name(ggml_add(ctx, written, factor), "sum");
  Graph* graph = graph_of(ctx, ggml_neg(ctx, ggml_set_name(ggml_sqr(ctx, sum), "square")));
  for (int i = 0; i < count; ++i) {
    ramp(x, i % 7, 0.5f), ramp(factor, i == bad ? 1e30f : 1, 0);
    put(row, (int64_t[]){i % cache->ne[1]});
    compute(graph);
    dprintf(1, "%d\n", i);
  }
  dprintf(1, "done\n");
  if (server) pause();
}

// A fused RMS_NORM and MUL never writes the norm's own result.
static void fusion(void) {
  Context* ctx = context(false);
  Tensor* x = ramp(leaf(ctx, "x", GGML_TYPE_F32, 4, 1), 1, 1);
  Tensor* norm = ggml_rms_norm(ctx, ggml_set_name(ggml_sqr(ctx, x), "square"), 0);
  Tensor* scaled =
      ggml_set_name(ggml_mul(ctx, ramp(ggml_set_name(norm, "norm"), 7, 0), x), "scaled");
  compute(graph_of(ctx, ggml_neg(ctx, scaled)));
  puts(*(float*)norm->data == 7 ? "fused" : "apart");
}

static void training(void) {
  Context* ctx = context(false);
  Tensor* w = ramp(leaf(ctx, "w", GGML_TYPE_F32, 4, 1), 1, 1);
  ggml_set_param(w);
  Tensor* loss = ggml_sum(ctx, ggml_sqr(ctx, w));
  ggml_set_loss(loss);
  Graph* graph = ggml_new_graph_custom(ctx, 64, true);
  ggml_build_forward_expand(graph, loss);
  ggml_build_backward_expand(ctx, graph, NULL);
  ggml_graph_reset(graph);
  compute(graph);
}

// Weights from the GGUF in the argument, of which the program changes one.
static void tampering(void) {
  Context *weights, *ctx = context(false);
  gguf_init_from_file(argument, (struct gguf_init_params){false, &weights});
  Graph* graph =
      graph_of(ctx, ggml_add(ctx, ggml_get_tensor(weights, "a"), ggml_get_tensor(weights, "b")));
  compute(graph);
  *(float*)ggml_get_tensor(weights, "b")->data = 100;
  compute(graph);
}

// A weight that is in no file, in the CPU's repacking buffer if this build has one for it.
static void repacked(void) {
  ggml_backend_t cpu = ggml_backend_cpu_init();
  ggml_backend_dev_t device = ggml_backend_get_device(cpu);
  ggml_backend_dev_get_extra_bufts_t extra = ggml_backend_reg_get_proc_address(
      ggml_backend_dev_backend_reg(device), "ggml_backend_dev_get_extra_bufts");
  ggml_backend_buffer_type_t* kind = extra(device);
  while (*kind && strcmp(ggml_backend_buft_name(*kind), "CPU_REPACK")) ++kind;
  Context *weights = context(true), *ctx = context(false);
  Tensor* w = ggml_new_tensor_2d(weights, GGML_TYPE_Q4_0, 64, 16);
  ggml_backend_alloc_ctx_tensors_from_buft(weights, *kind ? *kind : ggml_backend_cpu_buffer_type());
  char blocks[16 * 36];
  ggml_quantize_chunk(GGML_TYPE_Q4_0, ramp(leaf(ctx, "", GGML_TYPE_F32, 64, 16), -2, 0.004f)->data,
                      blocks, 0, 16, 64, NULL);
  put(w, blocks);
  Tensor* out = ggml_mul_mat(ctx, w, ramp(leaf(ctx, "x", GGML_TYPE_F32, 64, 1), -1, 0.03f));
  for (int i = 0; i < 2; ++i) compute(graph_of(ctx, out));
  puts(ggml_backend_buffer_name(w->buffer));
}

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

static void devices(void) {
  ggml_backend_t backends[] = {ggml_backend_cpu_init(), ggml_backend_cpu_init()};
  ggml_backend_sched_t scheduler = ggml_backend_sched_new(backends, NULL, 2, 2048, false, false);
  Context* ctx = context(true);
  Tensor* x = leaf(ctx, "x", GGML_TYPE_F32, 4, 1);
  ggml_set_input(x);
  Tensor* first = ggml_set_name(ggml_sqr(ctx, x), "twin");
  Tensor* second = ggml_set_name(ggml_scale(ctx, first, 10), "twin");
  Tensor* tail = ggml_set_name(ggml_view_1d(ctx, second, 2, 8), "tail");
  Tensor* out = ggml_set_name(ggml_sub(ctx, first, tail), "out");
  Graph* graph = graph_of(ctx, out);
  Tensor* placed[] = {x, first, second, out};
  for (int i = 0; i < 4; ++i) {
    ggml_backend_sched_set_tensor_backend(scheduler, placed[i], backends[i == 1 || i == 2]);
  }
  separate = true;
  ggml_backend_sched_alloc_graph(scheduler, graph);
  ramp(x, 1, 1);
  ggml_backend_sched_graph_compute(scheduler, graph);
  print(out);
}

// Asks for one node, and then does what the argument says.
static bool watch(Tensor* node, bool ask, void* label) {
  printf("%s %s %s\n", (char*)label, ask ? "ask" : "tell", node->name);
  if (ask) return !strcmp(node->name, "second");
  if (!strcmp(argument, "change")) ramp(node, 100, 0);
  if (!strcmp(argument, "exit")) exit(3);
  return strcmp(argument, "cancel");
}

static void callback(void) {
  ggml_backend_t cpu = ggml_backend_cpu_init();
  ggml_backend_sched_t scheduler = ggml_backend_sched_new(&cpu, NULL, 1, 2048, false, false);
  Context* ctx = context(true);
  Tensor* x = leaf(ctx, "x", GGML_TYPE_F32, 2, 1);
  ggml_set_input(x);
  Tensor* second = ggml_set_name(ggml_neg(ctx, ggml_set_name(ggml_sqr(ctx, x), "first")), "second");
  Tensor* third = ggml_set_name(ggml_scale(ctx, second, 2), "third");
  Graph* graph = graph_of(ctx, third);
  ggml_backend_sched_set_eval_callback(scheduler, watch, "mine");
  ggml_backend_sched_alloc_graph(scheduler, graph);
  for (int i = 0; i < 2; ++i) {
    ramp(x, 1, 1);
    ggml_backend_sched_graph_compute(scheduler, graph);
    print(third);
  }
}

int main(int count, char** words) {
  const struct {
    const char* name;
    void (*run)(void);
  } scenarios[] = {{"mixed", mixed},         {"crash", crash},       {"loop", loop},
                   {"announced", announced}, {"crowd", crowd},       {"daemon", daemon_like},
                   {"overflow", overflow},   {"fusion", fusion},     {"training", training},
                   {"tampering", tampering}, {"repacked", repacked}, {"devices", devices},
                   {"callback", callback},   {"stream", stream}};
  if (count > 2) argument = words[2];
  for (size_t i = 0; count > 1 && i < sizeof scenarios / sizeof *scenarios; ++i) {
    if (!strcmp(words[1], scenarios[i].name)) return scenarios[i].run(), 0;
  }
  return 64;
}
