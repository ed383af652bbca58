#pragma once

namespace ggnb {

// Whether this thread's evaluation is llama.cpp's warm-up, or one of its probes of a context.
bool is_warmup();
// Follows `llama_set_warmup`, which tells where the backtrace has no names.
void set_warmup(bool on);

}  // namespace ggnb
