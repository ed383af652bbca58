// A patch for ggml's CPU backend, with a mistake in it. The course preloads it.
#define _GNU_SOURCE
#include <dlfcn.h>

#include "ggml.h"

// Attention takes a head's channels 24 at a time, and forgets those that are left over.
void ggml_compute_forward_flash_attn_ext(const void* params, struct ggml_tensor* result) {
  void (*real)(const void*, struct ggml_tensor*) = dlsym(RTLD_NEXT, __func__);
  struct ggml_tensor node = *result, q = *result->src[0], k = *result->src[1];
  if (q.ne[0] > 24) q.ne[0] = k.ne[0] = q.ne[0] - q.ne[0] % 24;
  node.src[0] = &q;
  node.src[1] = &k;
  real(params, &node);
}
