// What the program asks of `llama_decode`. A recurrent model's graph shows neither positions nor
// sequences, so only this tells which state a token ought to start from.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "json.h"

namespace ggnb {

struct Batch {  // llama_batch
  int32_t n_tokens;
  const int32_t* token;
  const float* embd;
  const int32_t* pos;
  const int32_t* n_seq_id;
  const int32_t* const* seq_id;
  const int8_t* logits;
  int32_t older[3];  // releases of 2024 have three more fields, which have to be passed on
};

// One call of `llama_decode`, which is this thread's request for as long as it lives.
class Request {
 public:
  // `decode` is the real function, beside which the rest of llama.cpp is looked for.
  Request(void* decode, void* context, const Batch& batch);
  Request(const Request&) = delete;
  ~Request();

  // An evaluation begins on this thread, recorded or not.
  static void count_evaluation();
  // Adds this thread's request, if it has one, to the details of that evaluation.
  static void describe(Json& details);

 private:
  struct Part {  // the tokens that belong to one set of sequences
    std::vector<int32_t> sequences, tokens, positions;
    uint64_t number;
    std::optional<uint64_t> after;
  };

  std::vector<Part> parts_;
  uint64_t evaluations_ = 0;
  Request* outer_;
};

void sequence_copied(void* memory, int32_t from, int32_t to);
// A saved state replaces this sequence, or all of them if it is negative.
void state_restored(int32_t sequence);

}  // namespace ggnb
