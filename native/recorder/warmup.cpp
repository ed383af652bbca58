#include "warmup.h"

#include <dlfcn.h>
#include <unwind.h>

#include <cstring>

namespace ggnb {
namespace {

constexpr const char* kCallers[] = {"common_init_from_params", "common_context_can_seq_rm",
                                    "common_speculative_is_compat"};

thread_local bool announced = false;

struct Search {
  int frames_left = 17;  // those callers are a few frames up, and naming a frame is slow
  bool found = false;
};

_Unwind_Reason_Code visit(_Unwind_Context* frame, void* state) {
  Search& search = *static_cast<Search*>(state);
  Dl_info info;
  if (dladdr(reinterpret_cast<void*>(_Unwind_GetIP(frame) - 1), &info) && info.dli_sname) {
    for (const char* caller : kCallers) search.found |= !!std::strstr(info.dli_sname, caller);
  }
  return search.found || --search.frames_left == 0 ? _URC_END_OF_STACK : _URC_NO_REASON;
}

}  // namespace

bool is_warmup() {
  Search search;
  if (!announced) _Unwind_Backtrace(visit, &search);
  return announced || search.found;
}

void set_warmup(bool on) { announced = on; }

}  // namespace ggnb
