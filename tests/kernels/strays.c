// Preloaded into llama.cpp, it makes a CPU kernel write where it should not. Use one thread.
//
// FAULT  what the gated unit also does: "residual" zeroes the start of the live residual, "nan"
//        puts a NaN there, "positions" changes an input, "weight" the last norm's weight, "cell"
//        and "moving cell" layer 0's first cached V; "unsteady" rounds otherwise in each call.
//        Or "garbage": a softmax adds 0 × NaN to one row
// LAYER  where (1)
// FROM   from the evaluation with this first position on (0)
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml.h"

typedef struct ggml_tensor Tensor;

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static void *residual, *positions, *values, *weight;
static int position;

static bool is(const char* fault) { return !strcmp(getenv("FAULT"), fault); }

static bool is_due(const Tensor* node) {
  const char *layer = getenv("LAYER") ? getenv("LAYER") : "1", *dash = strrchr(node->name, '-');
  const bool is_there = dash && (!strcmp(layer, "all") || !strcmp(dash + 1, layer));
  return is_there && position >= (getenv("FROM") ? atoi(getenv("FROM")) : 0);
}

void ggml_compute_forward_rms_norm(const void* params, Tensor* node) {
  residual = node->src[0]->data;
  REAL(ggml_compute_forward_rms_norm)(params, node);
}

void ggml_compute_forward_rms_norm_mul_fused(const void* params, Tensor* norm, Tensor* product) {
  residual = norm->src[0]->data;
  REAL(ggml_compute_forward_rms_norm_mul_fused)(params, norm, product);
}

void ggml_compute_forward_mul(const void* params, Tensor* node) {
  weight = node->src[1]->data;
  REAL(ggml_compute_forward_mul)(params, node);
}

void ggml_compute_forward_rope(const void* params, Tensor* node) {
  positions = node->src[1]->data;
  if (strstr(node->name, "-0")) position = *(int32_t*)positions;
  REAL(ggml_compute_forward_rope)(params, node);
}

void ggml_compute_forward_set_rows(const void* params, Tensor* node) {
  if (!strcmp(node->view_src->name, "cache_v_l0")) values = node->view_src->data;
  REAL(ggml_compute_forward_set_rows)(params, node);
}

void ggml_compute_forward_glu(const void* params, Tensor* node) {
  REAL(ggml_compute_forward_glu)(params, node);
  if (!is_due(node)) return;
  if (is("residual")) memset(residual, 0, 16 * sizeof(float));
  if (is("nan")) ((float*)residual)[3] = NAN;
  if (is("positions")) *(int32_t*)positions += 7;
  for (int i = 0; is("unsteady") && i < 64; ++i)
    ((float*)node->data)[i] *= 1 + (rand() % 3) * 0x1p-23f;
  if (is("weight")) memset(weight, 0, 8);
  if (is("moving cell")) memset((char*)values + 2 * position, 0, 2);
  if (is("cell")) memset(values, 0, 32);
}

void ggml_compute_forward_soft_max(const void* params, Tensor* node) {
  REAL(ggml_compute_forward_soft_max)(params, node);
  if (!is("garbage") || !is_due(node) || node->ne[1] < 3) return;
  for (int64_t i = 0; i < node->ne[0]; ++i) ((float*)node->data)[2 * node->ne[0] + i] += 0 * NAN;
}
