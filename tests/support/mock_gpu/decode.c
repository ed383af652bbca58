// Usage: decode BACKEND MODEL [SETTING=NUMBER]…
//
// layers     how many are on the devices (all)      split   llama.cpp's split mode (1, by layer)
// prompt     its length (5)                         ubatch  the tokens in one evaluation (64)
// generate   single tokens after it (1)             flash   whether attention is (1)
// cpu-moe    the experts stay on the host (0)       moe-cache  bytes of them on the devices (0)
// mmap       whether the file is mapped (1)
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-cpu.h"
#include "llama.h"

static char** words;

static int setting(const char* name, int otherwise) {
  for (char** word = words + 3; *word; ++word) {
    const size_t length = strlen(name);
    if (!strncmp(*word, name, length) && (*word)[length] == '=') return atoi(*word + length + 1);
  }
  return otherwise;
}

int main(int count, char** given) {
  words = given;
  llama_backend_init();
  if (count < 3 || !ggml_backend_load(words[1])) return 64;
  const struct llama_model_tensor_buft_override experts[] = {
      {"_exps", ggml_backend_cpu_buffer_type()}, {NULL, NULL}};
  struct llama_model_params placing = llama_model_default_params();
  placing.n_gpu_layers = setting("layers", -1);
  placing.split_mode = setting("split", LLAMA_SPLIT_MODE_LAYER);
  placing.use_extra_bufts = false;
  if (!setting("mmap", 1)) placing.load_mode = LLAMA_LOAD_MODE_NONE;
  if (setting("cpu-moe", 0)) placing.tensor_buft_overrides = experts;
  struct llama_model* model = llama_model_load_from_file(words[2], placing);
  struct llama_context_params params = llama_context_default_params();
  params.n_ctx = params.n_batch = 256, params.n_ubatch = setting("ubatch", 64);
  params.n_threads = params.n_threads_batch = 1;
  params.flash_attn_type = setting("flash", 1);
  params.moe_cache_size = setting("moe-cache", 0);
  struct llama_context* context = model ? llama_init_from_model(model, params) : NULL;
  if (!context) return 1;

  llama_token tokens[256];
  for (int i = 0; i < 256; ++i) tokens[i] = 3 + i * 37 % 120;
  const size_t size = llama_vocab_n_tokens(llama_model_get_vocab(model)) * sizeof(float);
  for (int step = 0, done = 0; step <= setting("generate", 1); ++step) {
    const int length = step ? 1 : setting("prompt", 5);
    if (llama_decode(context, llama_batch_get_one(tokens + done, length))) return 2;
    done += length;
    const unsigned char* logits = (unsigned char*)llama_get_logits_ith(context, -1);
    uint64_t digest = 0;
    for (size_t i = 0; i < size; ++i) digest = digest * 1000003 + logits[i];
    printf("%016llx\n", (unsigned long long)digest);
  }
}
