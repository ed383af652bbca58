// Preloaded, it plants the fault in a CPU kernel that $FAULT names, with any number of threads.
// The real functions are found by RTLD_NEXT, or else in the library that $LIBRARY names.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ggml.h"

typedef struct ggml_tensor Tensor;
typedef struct {
  int thread, threads;
  size_t room;
  void *scratch, *pool;
} Params;

void ggml_barrier(void* pool);

static void* next(const char* name) {
  return dlsym(getenv("LIBRARY") ? dlopen(getenv("LIBRARY"), RTLD_NOW) : RTLD_NEXT, name);
}

#define REAL(name) ((__typeof__(&name))next(#name))

static bool is(const char* fault) { return getenv("FAULT") && !strcmp(getenv("FAULT"), fault); }

// Blocks are summed three at a time, and those left over after a full round are lost.
void ggml_vec_dot_q8_0_q8_0(int n, float* s, size_t bs, const void* x, size_t bx, const void* y,
                            size_t by, int rows) {
  static __thread __typeof__(&ggml_vec_dot_q8_0_q8_0) real;
  static __thread bool drops;
  if (!real) real = REAL(ggml_vec_dot_q8_0_q8_0), drops = is("tail");
  real(drops && n > 96 ? n - n % 96 : n, s, bs, x, bx, y, by, rows);
}

// A cache with one head for each query head, which is that head modulo the number of groups.
static Tensor by_modulo(const Tensor* cache, int64_t heads) {
  Tensor copy = *cache;
  const size_t row = ggml_row_size(cache->type, cache->ne[0]);
  copy.ne[2] = heads;
  for (int axis = 1; axis < 4; axis++) {
    copy.nb[axis] = axis == 1 ? row : copy.nb[axis - 1] * copy.ne[axis - 1];
  }
  copy.data = malloc(ggml_nbytes(&copy));
  for (int64_t i = 0; i < ggml_nrows(&copy); i++) {
    const int64_t cell = i % copy.ne[1], head = i / copy.ne[1] % heads % cache->ne[2];
    const size_t start = cell * cache->nb[1] + head * cache->nb[2];
    const char* sequence = (char*)cache->data + i / copy.ne[1] / heads * cache->nb[3];
    memcpy((char*)copy.data + i * row, sequence + start, row);
  }
  return copy;
}

void ggml_compute_forward_flash_attn_ext(const Params* params, Tensor* dst) {
  if (!is("heads")) {
    REAL(ggml_compute_forward_flash_attn_ext)(params, dst);
    if (!is("factor")) return;
    ggml_barrier(params->pool);
    for (int64_t i = 0; !params->thread && i < ggml_nelements(dst); i++) {
      ((float*)dst->data)[i] *= 1.002f;
    }
    return;
  }
  const int64_t heads = dst->src[0]->ne[2];
  Tensor node = *dst, keys = by_modulo(dst->src[1], heads), values = by_modulo(dst->src[2], heads);
  node.src[1] = &keys, node.src[2] = &values;
  REAL(ggml_compute_forward_flash_attn_ext)(params, &node);
  free(keys.data), free(values.data);
}

void ggml_compute_forward_rope(const Params* params, Tensor* dst) {
  Tensor node = *dst, source = *dst->src[0];
  node.src[0] = &source;
  for (int axis = 1; is("strides") && dst->data == source.data && axis < 4; axis++) {
    node.nb[axis] = source.nb[axis] = source.nb[axis - 1] * source.ne[axis - 1];
  }
  REAL(ggml_compute_forward_rope)(params, &node);
}

void ggml_compute_forward_soft_max(const Params* params, Tensor* dst) {
  Tensor node = *dst;
  if (is("mask") && dst->ne[0] > 20) node.src[1] = NULL;
  if (is("abort") && dst->ne[0] > 20 && dst->ne[1] > 1) GGML_ABORT("rows of over 20");
  if (is("segfault") && dst->ne[0] > 20) node.data = NULL;
  while (is("hang")) sleep(1);
  REAL(ggml_compute_forward_soft_max)(params, &node);
}

// The index goes through a byte.
void ggml_compute_forward_get_rows(const Params* params, Tensor* dst) {
  Tensor node = *dst, ids = *dst->src[1];
  int32_t* low = malloc(ggml_nbytes(&ids));
  for (size_t i = 0; i < ggml_nbytes(&ids) / 4; i++) low[i] = ((int32_t*)ids.data)[i] & 255;
  ids.data = low;
  if (is("byte")) node.src[1] = &ids;
  REAL(ggml_compute_forward_get_rows)(params, &node);
  free(low);
}

void ggml_compute_forward_cpy(const Params* params, Tensor* dst) {
  Tensor node = *dst, source = *dst->src[0];
  node.src[0] = &source;
  if (is("offset")) source.data = (char*)source.data - source.view_offs;
  REAL(ggml_compute_forward_cpy)(params, &node);
}

void ggml_compute_forward_rms_norm(const Params* params, Tensor* dst) {
  Tensor node = *dst;
  if (is("epsilon")) *(float*)node.op_params *= 1000;
  REAL(ggml_compute_forward_rms_norm)(params, &node);
}

// It clears the start of the residual, which it reaches through the norm before it.
void ggml_compute_forward_glu(const Params* params, Tensor* dst) {
  REAL(ggml_compute_forward_glu)(params, dst);
  for (Tensor* t = dst; is("stray") && t; t = t->src[t->op == GGML_OP_MUL_MAT]) {
    if (t->op == GGML_OP_RMS_NORM) return (void)memset(t->src[0]->data, 0, sizeof(float));
  }
}

void ggml_compute_forward_rms_norm_mul_fused(const Params* params, Tensor* norm, Tensor* product) {
  if (is("fused abort")) GGML_ABORT("fused");
  Tensor node = *norm, result = *product;
  result.src[product->src[1] == norm] = &node;
  if (is("fused")) *(float*)node.op_params += 0.5f;
  REAL(ggml_compute_forward_rms_norm_mul_fused)(params, &node, &result);
}

// With "race", a product does not wait for its activations to be quantised, and they come late.
static __thread bool skips;

void ggml_barrier(void* pool) {
  if (!skips) REAL(ggml_barrier)(pool);
  skips = false;
}

void ggml_compute_forward_mul_mat(const Params* params, Tensor* dst) {
  skips = is("race") && params->threads > 1;
  if (skips && params->thread == params->threads - 1) usleep(500);
  REAL(ggml_compute_forward_mul_mat)(params, dst);
  skips = false;
}
