// steps MODEL unified|split STEP...: drives llama.cpp's API, with two sequences. A step is one of
//   "feed SEQUENCE POSITION COUNT FIRST_ID", which adds tokens to the batch, and "decode";
//   "remove SEQUENCE FROM TO", "shift SEQUENCE FROM BY", "copy SEQUENCE OTHER" and
//   "move SEQUENCE OTHER", which saves and loads.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

static void feed(llama_batch* batch, int sequence, int position, int id) {
  const int row = batch->n_tokens++;
  batch->token[row] = id;
  batch->pos[row] = position;
  batch->n_seq_id[row] = 1;
  batch->seq_id[row][0] = sequence;
  batch->logits[row] = 0;
}

static bool move(struct llama_context* context, int from, int to) {
  const size_t size = llama_state_seq_get_size(context, from);
  uint8_t* saved = malloc(size);
  llama_state_seq_get_data(context, saved, size, from);
  const bool loaded = llama_state_seq_set_data(context, saved, size, to);
  free(saved);
  return loaded;
}

int main(int count, char** words) {
  ggml_backend_load_all();
  struct llama_model* model = llama_model_load_from_file(words[1], llama_model_default_params());
  struct llama_context_params params = llama_context_default_params();
  params.n_ctx = 512;
  params.n_ubatch = 32;
  params.n_seq_max = 2;
  params.n_threads = params.n_threads_batch = 1;
  params.kv_unified = strcmp(words[2], "unified") == 0;
  params.swa_full = false;
  struct llama_context* context = model ? llama_init_from_model(model, params) : NULL;
  if (!context) return 1;
  llama_memory_t memory = llama_get_memory(context);
  llama_batch batch = llama_batch_init(512, 0, 1);
  for (char** step = words + 3; step < words + count; step++) {
    int a, b, c, id;
    if (sscanf(*step, "feed %d %d %d %d", &a, &b, &c, &id) == 4) {
      for (int i = 0; i < c; i++) feed(&batch, a, b + i, id + i % 50);
      batch.logits[batch.n_tokens - 1] = 1;
    } else if (sscanf(*step, "remove %d %d %d", &a, &b, &c) == 3) {
      if (!llama_memory_seq_rm(memory, a, b, c)) return 1;
    } else if (sscanf(*step, "shift %d %d %d", &a, &b, &c) == 3) {
      llama_memory_seq_add(memory, a, b, -1, c);
    } else if (sscanf(*step, "copy %d %d", &a, &b) == 2) {
      llama_memory_seq_cp(memory, a, b, -1, -1);
    } else if (sscanf(*step, "move %d %d", &a, &b) == 2) {
      if (!move(context, a, b)) return 1;
    } else {
      if (strcmp(*step, "decode") != 0 || llama_decode(context, batch) != 0) return 1;
      batch.n_tokens = 0;
    }
  }
  return 0;
}
