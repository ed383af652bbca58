// Preloaded into llama.cpp, it plants the fault in a cache, a mask or a shift that $FAULT names.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-backend.h"
#include "ggml.h"

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static bool is(const char* fault) { return strcmp(getenv("FAULT"), fault) == 0; }

// The source in `slot` of the first node with this op.
static struct ggml_tensor* operand(struct ggml_cgraph* graph, enum ggml_op op, int slot, int skip) {
  for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
    struct ggml_tensor* node = ggml_graph_node(graph, i);
    if (node->op == op && skip-- == 0) return node->src[slot];
  }
  return NULL;
}

static void spoil_mask(struct ggml_tensor* mask, const int32_t* positions, int tokens) {
  float* last = (float*)mask->data + (tokens - 1) * mask->ne[0];
  float* first = mask->data;
  const int position = positions[tokens - 1];
  for (int cell = 0; cell < mask->ne[0]; cell++) {
    if (is("leak") && tokens == 2 && first[cell] == 0) last[cell] = 0;
    if (is("future") && tokens > 2 && cell == 1) first[cell] = 0;
    if (is("both ways") && tokens > 2 && last[cell] == 0) {
      for (int row = 0; row < tokens; row++) first[row * mask->ne[0] + cell] = 0;
    }
    if (is("no prefix") && tokens == 2 && cell < 6) last[cell] = -INFINITY;
    if (is("draft") && tokens == 1 && cell < 12) last[cell] = 0;
    if (is("first cell") && tokens == 3 && cell == 0) last[cell] = 0;
    if (position < 14) continue;
    if (is("hole") && cell == 3) last[cell] = -INFINITY;
    if (is("lost start") && cell == 0) last[cell] = -INFINITY;
    if (is("lost all") && cell < position) last[cell] = -INFINITY;
    if (is("not itself") && cell == position) last[cell] = -INFINITY;
    if (is("empty") && cell == 40) last[cell] = 0;
  }
}

static void spoil_cells(struct ggml_cgraph* graph, int32_t* positions) {
  struct ggml_tensor* k = ggml_graph_get_tensor(graph, "cache_k_l2");
  int64_t *k_cells = operand(graph, GGML_OP_SET_ROWS, 1, 0)->data,
          *v_cells = operand(graph, GGML_OP_SET_ROWS, 1, 1)->data;
  if (is("zeroed")) memset((char*)k->data + 2 * k->nb[1], 0, k->nb[1]);
  if (is("one bit")) ((char*)k->data)[4 * k->nb[1] + 6] ^= 1;
  if (is("v elsewhere")) v_cells[0] += 1;
  if (is("overwritten")) k_cells[0] = v_cells[0] = 2;
  if (is("position again")) positions[0] -= 1;
}

static void spoil_outputs(struct ggml_cgraph* graph, int tokens) {
  struct ggml_tensor* picker = operand(graph, GGML_OP_GET_ROWS, 1, 1);
  if (!picker || !picker->ne[0]) return;
  int32_t* rows = picker->data;
  if (is("output early") && tokens > 2) rows[0] -= 1;
  if (is("output twice") && picker->ne[0] == 2) rows[1] = rows[0];
  if (is("outputs swapped") && tokens == 2 && picker->ne[0] == 2) rows[0] = 1, rows[1] = 0;
}

static void write_to_stream_0(struct ggml_cgraph* graph, int tokens) {
  int64_t *k_cells = operand(graph, GGML_OP_SET_ROWS, 1, 0)->data,
          *v_cells = operand(graph, GGML_OP_SET_ROWS, 1, 1)->data;
  for (int row = 0; row < tokens; row++) k_cells[row] = v_cells[row] %= 256;
}

static void spoil_states(struct ggml_cgraph* graph) {
  static int evaluations;
  if (evaluations++ == 0) return;
  for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
    struct ggml_tensor* node = ggml_graph_node(graph, i);
    if (!node->src[0] || strncmp(node->src[0]->name, "cache_", 6) != 0) continue;
    if (is("state kept") && node->op == GGML_OP_SCALE) *(float*)node->op_params = 1;
    if (is("states swapped") && node->op == GGML_OP_GET_ROWS && node->src[1]->ne[0] == 2) {
      memcpy(node->src[1]->data, (int32_t[]){1, 0}, 2 * sizeof(int32_t));
    }
  }
}

enum ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t sched,
                                                        struct ggml_cgraph* graph) {
  struct ggml_tensor* mask = ggml_graph_get_tensor(graph, "attn_inp_kq_mask");
  struct ggml_tensor* positions = operand(graph, GGML_OP_ROPE, 1, 0);
  if (positions && !operand(graph, GGML_OP_GET_ROWS, 0, 0)) {  // a shift, by these distances
    if (is("shift not run")) return GGML_STATUS_SUCCESS;
    int32_t* by = positions->data;
    for (int cell = 0; cell < positions->ne[0]; cell++) {
      if (is("self-extend mended") && by[cell] > 0) by[cell] = -by[cell];
      if (is("shift too far") && by[cell]) by[cell] -= 1;
      if (is("shift too near") && by[cell]) by[cell] += 1;
      if (is("shift misses a cell") && cell == 20) by[cell] = 0;
    }
  }
  if (is("state kept") || is("states swapped")) spoil_states(graph);
  if (is("stream 0")) write_to_stream_0(graph, positions->ne[0]);
  if (mask && positions) {
    spoil_outputs(graph, positions->ne[0]);
    const int first = *(int32_t*)positions->data;
    for (int i = 0; i < positions->ne[0] && is("positions restart") && positions->ne[0] > 1; i++) {
      ((int32_t*)positions->data)[i] -= first;
    }
    spoil_mask(mask, positions->data, positions->ne[0]);
    if (*(int32_t*)positions->data == 14) spoil_cells(graph, positions->data);
    // What only a batch of one token computes differently: layer 1's activation.
    for (int i = 0; i < ggml_graph_n_nodes(graph) && is("by batch") && positions->ne[0] == 1; i++) {
      struct ggml_tensor* node = ggml_graph_node(graph, i);
      if (strcmp(node->name, "ffn_swiglu-1") == 0) node->op_params[0] = GGML_GLU_OP_REGLU;
      if (strcmp(node->name, "l_out-1") == 0) node->op = GGML_OP_SUB;
    }
  }
  return REAL(ggml_backend_sched_graph_compute_async)(sched, graph);
}

// Only the context shift has a RoPE in place.
struct ggml_tensor* ggml_rope_ext_inplace(struct ggml_context* ctx, struct ggml_tensor* a,
                                          struct ggml_tensor* b, struct ggml_tensor* c, int n_dims,
                                          int mode, int n_ctx_orig, float base, float scale,
                                          float ext, float attn, float fast, float slow) {
  if (is("shift base")) base = 1000;
  if (is("shift mode")) mode = GGML_ROPE_TYPE_NEOX;
  if (is("shift gain")) attn = 1.1f;
  if (is("shift skips") && strstr(a->name, "_l3")) return a;
  return REAL(ggml_rope_ext_inplace)(ctx, a, b, c, n_dims, mode, n_ctx_orig, base, scale, ext, attn,
                                     fast, slow);
}

// The kernel of that RoPE leaves its last head as it was.
void ggml_compute_forward_rope(const void* params, struct ggml_tensor* dst) {
  struct ggml_tensor node = *dst, source = *dst->src[0];
  if (is("shift kernel") && dst->view_src) node.ne[1] = source.ne[1] = dst->ne[1] - 1;
  node.src[0] = &source;
  REAL(ggml_compute_forward_rope)(params, &node);
}

// A saved state is read back with this.
void ggml_backend_tensor_set(struct ggml_tensor* tensor, const void* data, size_t at, size_t size) {
  const char* name = tensor->name;
  if (is("v late") && strstr(name, "cache_v")) at += ggml_type_size(tensor->type);  // transposed
  if (is("one k late") && strstr(name, "cache_k_l2")) at += tensor->nb[1];
  if (is("one k lost") && strstr(name, "cache_k_l3")) return;
  REAL(ggml_backend_tensor_set)(tensor, data, at, size);
}

// A sequence is copied to another stream with this. Releases declare it with and without const.
void copy(struct ggml_tensor* from, struct ggml_tensor* to) __asm__("ggml_backend_tensor_copy");
void copy(struct ggml_tensor* from, struct ggml_tensor* to) {
  if (!is("v not copied") || !strstr(from->name, "cache_v"))
    REAL(ggml_backend_tensor_copy)(from, to);
}

// llama_kv_cache::get_n_kv, the number of cells that attention reads.
uint32_t _ZNK14llama_kv_cache8get_n_kvERKNS_9slot_infoE(void* cache, void* slot) {
  const uint32_t cells = REAL(_ZNK14llama_kv_cache8get_n_kvERKNS_9slot_infoE)(cache, slot);
  return is("short view") ? 32 : cells;
}
