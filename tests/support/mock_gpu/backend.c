// See __init__.py.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"

typedef struct ggml_tensor Tensor;
typedef ggml_backend_t Backend;
typedef ggml_backend_buffer_t Buffer;
typedef ggml_backend_buffer_type_t Kind;
typedef ggml_backend_dev_t Device;
typedef ggml_backend_event_t Event;

enum { kDevices = 2, kAlignment = 64, kOffloadedBatch = 32 };

static struct ggml_backend_reg registry;
static struct ggml_backend_device devices[kDevices];
static struct ggml_backend_buffer_type kinds[kDevices];
static size_t weights_read, others_read;

// A node to compute or bytes to upload. It owns copies, since the program may go on to reuse its
// own.
typedef struct Job {
  struct Job* next;
  Tensor node, sources[GGML_MAX_SRC];
  char* target;
  size_t size;
  char bytes[];
} Job;

static Job *queue, **queue_end = &queue;

static Job* enqueue(size_t size) {
  Job* job = *queue_end = calloc(1, sizeof(Job) + size);
  queue_end = &job->next;
  return job;
}

// Through the library's own handle, so that a recorder does not take this for the program's graph.
static void run(Tensor* node) {
  static __typeof__(&ggml_graph_compute) compute;
  static struct ggml_cgraph* graph;
  if (!graph) {
    Dl_info cpu;
    dladdr(ggml_cpu_init, &cpu);
    compute = dlsym(dlopen(cpu.dli_fname, RTLD_LAZY | RTLD_NOLOAD), "ggml_graph_compute");
    graph = ggml_new_graph_custom(ggml_init((struct ggml_init_params){1 << 16}), 1, false);
  }
  ggml_graph_clear(graph);
  ggml_graph_add_node(graph, node);
  struct ggml_cplan plan = ggml_graph_plan(graph, 1, NULL);
  plan.work_data = malloc(plan.work_size + 1);
  compute(graph, &plan);
  free(plan.work_data);
}

static void drain(void) {
  for (Job* job; (job = queue); free(job)) {
    job->target ? (void)memcpy(job->target, job->bytes, job->size) : run(&job->node);
    queue = job->next;
  }
  queue_end = &queue;
}

static void release(Buffer buffer) { drain(), free(buffer->context); }
static void* base(Buffer buffer) { return buffer->context; }
static void clear(Buffer buffer, uint8_t value) {
  drain(), memset(buffer->context, value, buffer->size);
}

static void set(Buffer buffer, Tensor* tensor, const void* data, size_t offset, size_t size) {
  memcpy((char*)tensor->data + offset, data, size);
}

static void get(Buffer buffer, const Tensor* tensor, void* data, size_t offset, size_t size) {
  *(buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS ? &weights_read : &others_read) += size;
  memcpy(data, (char*)tensor->data + offset, size);
}

static Buffer allocate(Kind kind, size_t size) {
  const struct ggml_backend_buffer_i calls = {.free_buffer = release,
                                              .get_base = base,
                                              .set_tensor = set,
                                              .get_tensor = get,
                                              .clear = clear};
  return ggml_backend_buffer_init(kind, calls,
                                  aligned_alloc(kAlignment, GGML_PAD(size, kAlignment)), size);
}

static const char* device_name(Device device) { return device == devices ? "CUDA0" : "CUDA1"; }
static const char* kind_name(Kind kind) { return device_name(kind->device); }
static const char* backend_name(Backend backend) { return device_name(backend->device); }
static size_t alignment(Kind kind) { return kAlignment; }

static void set_later(Backend backend, Tensor* tensor, const void* data, size_t at, size_t size) {
  Job* job = enqueue(size);
  job->target = (char*)tensor->data + at, job->size = size;
  memcpy(job->bytes, data, size);
}

static enum ggml_status compute_later(Backend backend, struct ggml_cgraph* graph) {
  for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
    Job* job = enqueue(0);
    job->node = *ggml_graph_node(graph, i);
    for (int slot = 0; slot < GGML_MAX_SRC; ++slot) {
      if (!job->node.src[slot]) continue;
      job->sources[slot] = *job->node.src[slot];
      job->node.src[slot] = &job->sources[slot];
    }
  }
  return GGML_STATUS_SUCCESS;
}

static void get_now(Backend backend, const Tensor* tensor, void* data, size_t at, size_t size) {
  drain(), memcpy(data, (char*)tensor->data + at, size);
}

static void synchronize(Backend backend) { drain(); }
static void free_backend(Backend backend) { drain(), free(backend); }
static void record_event(Backend backend, Event event) {}
static void await_event(Backend backend, Event event) { drain(); }
static void synchronize_event(Device device, Event event) { drain(); }
static void free_event(Device device, Event event) { free(event); }

static Event new_event(Device device) {
  Event event = calloc(1, sizeof *event);
  event->device = device;
  return event;
}

static Backend new_backend(Device device, const char* params) {
  static ggml_guid guid = "mock GPU backend";
  Backend backend = malloc(sizeof *backend);
  *backend = (struct ggml_backend){&guid,
                                   {.get_name = backend_name,
                                    .free = free_backend,
                                    .set_tensor_async = set_later,
                                    .get_tensor_async = get_now,
                                    .synchronize = synchronize,
                                    .graph_compute = compute_later,
                                    .event_record = record_event,
                                    .event_wait = await_event},
                                   device};
  return backend;
}

static const char* description(Device device) { return "Mock GPU"; }
static enum ggml_backend_dev_type type(Device device) { return GGML_BACKEND_DEVICE_TYPE_GPU; }
static void memory(Device device, size_t* unused, size_t* total) { *unused = *total = 1ull << 33; }
static Kind kind_of(Device device) { return &kinds[device - devices]; }
static bool supports_kind(Device device, Kind kind) { return kind == kind_of(device); }

static void properties(Device device, struct ggml_backend_dev_props* props) {
  *props = (struct ggml_backend_dev_props){.name = device_name(device),
                                           .description = description(device),
                                           .type = type(device),
                                           .caps = {.async = true, .events = true}};
  memory(device, &props->memory_free, &props->memory_total);
}

static bool supports_op(Device device, const Tensor* node) {
  return ggml_backend_dev_supports_op(ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0), node);
}

static bool offloads(Device device, const Tensor* node) {
  const int64_t batch = node->op == GGML_OP_MUL_MAT_ID ? node->ne[2] : node->ne[1];
  return node->op != GGML_OP_GET_ROWS && batch >= kOffloadedBatch;
}

static const char* registry_name(ggml_backend_reg_t reg) { return "CUDA"; }
static size_t device_count(ggml_backend_reg_t reg) { return kDevices; }
static Device device_at(ggml_backend_reg_t reg, size_t index) { return &devices[index]; }

static void report(void) { fprintf(stderr, "read back: %zu %zu\n", weights_read, others_read); }

ggml_backend_reg_t ggml_backend_init(void) {
  for (int i = 0; i < kDevices; ++i) {
    kinds[i] = (struct ggml_backend_buffer_type){
        {.get_name = kind_name, .alloc_buffer = allocate, .get_alignment = alignment}, &devices[i]};
    devices[i] = (struct ggml_backend_device){{.get_name = device_name,
                                               .get_description = description,
                                               .get_memory = memory,
                                               .get_type = type,
                                               .get_props = properties,
                                               .init_backend = new_backend,
                                               .get_buffer_type = kind_of,
                                               .supports_op = supports_op,
                                               .supports_buft = supports_kind,
                                               .offload_op = offloads,
                                               .event_new = new_event,
                                               .event_free = free_event,
                                               .event_synchronize = synchronize_event},
                                              &registry};
  }
  registry =
      (struct ggml_backend_reg){GGML_BACKEND_API_VERSION, {registry_name, device_count, device_at}};
  atexit(report);
  return &registry;
}
