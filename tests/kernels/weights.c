// Changes a weight between evaluations, in the way that the second argument names.
// Usage: weights BACKEND WAY
#include <string.h>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"

int main(int count, char** words) {
  const char* way = words[2];
  ggml_backend_dev_t device = ggml_backend_reg_dev_get(ggml_backend_load(words[1]), 0);
  ggml_backend_t backend =
      strcmp(way, "directly") ? ggml_backend_dev_init(device, NULL) : ggml_backend_cpu_init();
  const struct ggml_init_params params = {1 << 20, NULL, true};
  struct ggml_context *weights = ggml_init(params), *ctx = ggml_init(params);
  struct ggml_tensor* w = ggml_set_name(ggml_new_tensor_2d(weights, GGML_TYPE_F32, 8, 8), "w");
  struct ggml_tensor* staged = ggml_dup_tensor(ctx, w);
  struct ggml_cgraph* graph = ggml_new_graph(ctx);
  ggml_build_forward_expand(graph, ggml_sqr(ctx, w));
  ggml_backend_buffer_set_usage(ggml_backend_alloc_ctx_tensors(weights, backend),
                                GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
  ggml_backend_alloc_ctx_tensors(ctx, backend);
  for (int round = 1; round <= 4; ++round) {
    float values[64];
    for (int i = 0; i < 64; ++i) values[i] = round;
    ggml_backend_tensor_set(staged, values, 0, sizeof values);
    if (!strcmp(way, "async")) ggml_backend_tensor_set_async(backend, w, values, 0, sizeof values);
    if (!strcmp(way, "copy")) ggml_backend_tensor_copy_async(backend, backend, staged, w);
    if (!strcmp(way, "memset")) ggml_backend_tensor_memset(w, 60 + round, 0, sizeof values);
    if (!strcmp(way, "directly")) memcpy(w->data, values, sizeof values);
    ggml_backend_graph_compute(backend, graph);
  }
}
