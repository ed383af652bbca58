// Makes ggml stop after each node that is kept. Between stops, its backends fuse as they like.
#pragma once

#include <functional>

#include "ggml.h"

namespace ggnb {

// Each of these computes `graph` and returns ggml's status. Within one, ggml calls hooked
// functions itself; those calls are passed on untouched.

int compute_scheduled(const Api& api, Scheduler* scheduler, Graph* graph,
                      const std::function<int()>& compute);

// `compute` is given parts of the graph. `backend` is null for the CPU's own interface.
int compute_directly(const Api& api, Backend* backend, Graph* graph,
                     const std::function<int(Graph*)>& compute);

// Calls `allocate`, and notes which sources the scheduler replaced with copies.
bool allocate_scheduled(const Api& api, Scheduler* scheduler, Graph* graph,
                        const std::function<bool()>& allocate);

}  // namespace ggnb
