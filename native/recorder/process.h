// What it takes to run this process's kernels again: its ggml, its preloads and its switches.
#pragma once

#include <string>

#include "ggml.h"
#include "json.h"

namespace ggnb {

// LD_PRELOAD without the recorder.
std::string other_preloads();

// Adds the fields of a graph's "ggml" object.
void describe_build(const Api& api, const std::string& preload, Json& json);

// Adds the description and the type of `backend`'s device, as fields.
void describe_device(const Api& api, Backend* backend, Json& json);

}  // namespace ggnb
