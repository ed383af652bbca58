// Evaluates one graph that has an independent node for each name on the command line.
#include "ggml-cpu.h"
#include "ggml.h"

int main(int count, char** names) {
  struct ggml_context* ctx = ggml_init((struct ggml_init_params){1 << 20, NULL, false});
  struct ggml_cgraph* graph = ggml_new_graph(ctx);
  struct ggml_tensor* x = ggml_new_f32(ctx, 2);
  for (int i = 1; i < count; ++i) {
    ggml_build_forward_expand(graph, ggml_set_name(ggml_sqr(ctx, x), names[i]));
  }
  ggml_build_forward_expand(graph, ggml_sqr(ctx, x));  // the last node is always kept
  return ggml_graph_compute_with_ctx(ctx, graph, 1);
}
