// Preloaded into llama.cpp, it plants the faults in CPU kernels that $FAULT names.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ggml.h"

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

// The start of ggml's ggml_compute_params.
struct params {
  int thread, threads;
};

static bool is(const char* fault) { return strstr(getenv("FAULT"), fault) != NULL; }

// Query head h reads the cache's head h % n. Each head is a call of its own; use one thread.
void ggml_compute_forward_flash_attn_ext(const struct params* params, struct ggml_tensor* dst) {
  if (!is("heads by modulo")) return REAL(ggml_compute_forward_flash_attn_ext)(params, dst);
  struct ggml_tensor node = *dst, caches[2];
  for (int i = 0; i < 2; i++) {
    const struct ggml_tensor* cache = dst->src[1 + i];
    struct ggml_tensor* copy = node.src[1 + i] = &caches[i];
    *copy = *cache;
    copy->ne[2] = dst->src[0]->ne[2];
    copy->nb[1] = ggml_row_size(cache->type, cache->ne[0]);
    copy->nb[2] = copy->nb[1] * copy->ne[1];
    copy->nb[3] = copy->nb[2] * copy->ne[2];
    copy->data = malloc(copy->nb[3]);
    for (int64_t head = 0; head < copy->ne[2]; head++) {
      for (int64_t cell = 0; cell < copy->ne[1]; cell++) {
        memcpy((char*)copy->data + head * copy->nb[2] + cell * copy->nb[1],
               (char*)cache->data + head % cache->ne[2] * cache->nb[2] + cell * cache->nb[1],
               copy->nb[1]);
      }
    }
  }
  REAL(ggml_compute_forward_flash_attn_ext)(params, &node);
  free(caches[0].data);
  free(caches[1].data);
}

// The last row gets 0 times what happens to lie in scratch memory.
void ggml_compute_forward_soft_max(const struct params* params, struct ggml_tensor* dst) {
  REAL(ggml_compute_forward_soft_max)(params, dst);
  float* row = (float*)dst->data + (ggml_nrows(dst) - 1) * dst->ne[0];
  for (int64_t i = 0; is("garbage") && i < dst->ne[0]; i++) row[i] += 0 * NAN;
}

// In place, source and destination are both taken for contiguous.
void ggml_compute_forward_rope(const struct params* params, struct ggml_tensor* dst) {
  struct ggml_tensor node = *dst, source = *dst->src[0];
  if (is("strides") && dst->view_src) {
    for (int i = 1; i < 4; i++) source.nb[i] = node.nb[i] = node.nb[i - 1] * node.ne[i - 1];
  }
  node.src[0] = &source;
  REAL(ggml_compute_forward_rope)(params, &node);
}

// Rows are done 48 elements at a time, and the rest is left as it was.
void ggml_vec_swiglu_f32(int n, float* y, const float* x, const float* g) {
  REAL(ggml_vec_swiglu_f32)(is("not written") ? n - n % 48 : n, y, x, g);
}

// The first row of each result is added to whatever its memory held.
void ggml_compute_forward_get_rows(const struct params* params, struct ggml_tensor* dst) {
  float old[dst->ne[0]];
  if (ggml_nrows(dst)) memcpy(old, dst->data, sizeof old);
  REAL(ggml_compute_forward_get_rows)(params, dst);
  const bool adds = is("accumulates") && ggml_nrows(dst) && dst->src[0]->op != GGML_OP_NONE;
  for (int64_t i = 0; adds && i < dst->ne[0]; i++) ((float*)dst->data)[i] += old[i];
}

// Rows are written from cell 0 on, whatever the indices say.
void ggml_compute_forward_set_rows(const struct params* params, struct ggml_tensor* dst) {
  struct ggml_tensor node = *dst, indices = *dst->src[1];
  int64_t counted[indices.ne[0] + 1];
  for (int64_t i = 0; i < indices.ne[0]; i++) counted[i] = i;
  if (is("no indices")) indices.data = counted;
  node.src[1] = &indices;
  REAL(ggml_compute_forward_set_rows)(params, &node);
}

// A product's threads do not wait for each other's share of the rounded activations.
static _Thread_local bool skips;

void ggml_barrier(void* pool) {
  if (!skips) return REAL(ggml_barrier)(pool);
  skips = false;
}

void ggml_compute_forward_mul_mat(const struct params* params, struct ggml_tensor* dst) {
  skips = is("barrier");
  if (skips && params->thread) usleep(rand() % 2 * 2000);  // so that it shows on any machine
  REAL(ggml_compute_forward_mul_mat)(params, dst);
  skips = false;
}
