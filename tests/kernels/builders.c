// Builds graphs in named functions. As C++ they are in a namespace, and one is a template.
#include <stdlib.h>

#include "ggml-cpu.h"
#include "ggml.h"

typedef struct ggml_tensor Tensor;
typedef struct ggml_context Context;

#ifdef __cplusplus
namespace model {
  template<int kSize>
#endif
      static Tensor* build_attn(Context * ctx, Tensor * x) {
    Tensor* scores = ggml_mul_mat(ctx, x, x);        // scores
    Tensor* flat = ggml_reshape_1d(ctx, scores, 4);  // flat
    Tensor* part = ggml_view_1d(ctx, flat, 2, 0);    // part
    ggml_format_name(scores, "%s", "scores"), ggml_set_name(flat, "flat");
    return ggml_set_name(part, "part");
  }

  static Tensor* build_ffn(Context * ctx, Tensor * x) {
    Tensor* gated = ggml_swiglu_split(ctx, x, x);  // gated
    return ggml_set_name(gated, "gated");
  }
#ifdef __cplusplus
}  // namespace model
using model::build_ffn;
#define build_attn model::build_attn<2>
#endif

// Both graphs are built at the same addresses. With an argument, the second one crashes.
int main(int count, char** words) {
  void* memory = malloc(1 << 20);
  for (int round = 0; round < 2; ++round) {
    const struct ggml_init_params params = {1 << 20, memory, false};
    Context* ctx = ggml_init(params);
    Tensor* x = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 2, 2);  // x
    ggml_set_f32(ggml_set_name(x, "x"), 1);
    struct ggml_cgraph* graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, round ? build_ffn(ctx, x) : build_attn(ctx, x));
    if (round && count > 1) ggml_graph_node(graph, 0)->src[1] = NULL, x->type = GGML_TYPE_I32;
    ggml_graph_compute_with_ctx(ctx, graph, 1);
    ggml_free(ctx);
  }
}
