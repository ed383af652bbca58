// Preloaded into llama.cpp, it plants the fault in a CPU kernel that $FAULT names. Use one thread.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "ggml.h"

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static bool is(const char* fault) { return strcmp(getenv("FAULT"), fault) == 0; }

// Token i takes the mask's row i % 8.
void ggml_compute_forward_flash_attn_ext(const void* params, struct ggml_tensor* dst) {
  struct ggml_tensor node = *dst, mask = *dst->src[3];
  char* rows = malloc(ggml_nbytes(&mask));
  for (int64_t row = 0; row < ggml_nrows(&mask); row++) {
    const int64_t taken = is("mask row wraps") ? row % 8 : row;
    memcpy(rows + row * mask.nb[1], (char*)mask.data + taken * mask.nb[1], mask.nb[1]);
  }
  mask.data = rows;
  node.src[3] = &mask;
  REAL(ggml_compute_forward_flash_attn_ext)(params, &node);
  free(rows);
}

// Blocks are summed five at a time, and those left over after a full round are lost.
void ggml_vec_dot_q8_0_q8_0(int n, float* s, size_t bs, const void* x, size_t bx, const void* y,
                            size_t by, int rows) {
  static __typeof__(&ggml_vec_dot_q8_0_q8_0) real;
  static bool drops;
  if (!real) real = REAL(ggml_vec_dot_q8_0_q8_0), drops = is("tail dropped");
  const int round = 5 * ggml_blck_size(GGML_TYPE_Q8_0);
  real(drops && n > round ? n - n % round : n, s, bs, x, bx, y, by, rows);
}
