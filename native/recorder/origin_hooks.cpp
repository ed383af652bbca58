// The hooks that see tensors being made. There is none on ggml_init, by which programs test whether
// ggml is loaded.
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "hook.h"
#include "session.h"

using namespace ggnb;

namespace {

Tensor* noted(const Api& api, Context* context, Tensor* tensor, const void* caller) {
  Session& session = Session::get();
  if (!tensor || !session.wants_graphs()) return tensor;
  const Site site = {__builtin_frame_address(0), caller};
  bool is_new = false;
  session.attempt(api, [&] {
    // A context is filled from its start, so whatever lies further on is from an earlier graph.
    if (context) {
      const char* start = static_cast<const char*>(api.ggml_get_mem_buffer(context));
      session.origins.forget(tensor, start + api.ggml_get_mem_size(context));
    }
    is_new = !session.origins.made_as_before(tensor, site);
  });
  if (!is_new) return tensor;
  const Returns stack = call_stack(site);
  Addresses unknown;
  session.attempt(api, [&] { unknown = session.origins.unknown(stack); });
  for (uintptr_t address : unknown) {
    const Sighting sighting = sight(api, address);
    session.attempt(api, [&] { session.origins.learn(address, sighting); });
  }
  session.attempt(api, [&] { session.origins.made(tensor, site, stack); });
  return tensor;
}

}  // namespace

// ggml's constructors call this, but for those of views and of gated units.
HOOK Tensor* ggml_new_tensor(Context* context, int type, int axes, const int64_t* ne) {
  RESOLVE(ggml_new_tensor);
  return noted(api, context, real(context, type, axes, ne), __builtin_return_address(0));
}

// A view is named after its source as soon as it is made, and before it gets its op.
HOOK Tensor* ggml_format_name(Tensor* tensor, const char* format, ...) {
  RESOLVE(ggml_format_name);
  char name[kLongestName];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(name, sizeof name, format, arguments);
  va_end(arguments);
  const bool is_new = !std::strcmp(format, "%s (view)") || !std::strcmp(format, "%s (reshaped)");
  if (is_new && tensor->view_src && tensor->op == 0)
    noted(api, nullptr, tensor, __builtin_return_address(0));
  return real(tensor, "%s", name);
}

#define GGNB_CONSTRUCTOR(name, parameters, arguments)                  \
  HOOK Tensor* name parameters {                                       \
    RESOLVE(name);                                                     \
    return noted(api, c, real arguments, __builtin_return_address(0)); \
  }
#define GGNB_GATED(name)                                              \
  GGNB_CONSTRUCTOR(name, (Context * c, Tensor * a), (c, a))           \
  GGNB_CONSTRUCTOR(name##_swapped, (Context * c, Tensor * a), (c, a)) \
  GGNB_CONSTRUCTOR(name##_split, (Context * c, Tensor * a, Tensor * b), (c, a, b))

GGNB_GATED(ggml_reglu)
GGNB_GATED(ggml_geglu)
GGNB_GATED(ggml_swiglu)
GGNB_GATED(ggml_geglu_erf)
GGNB_GATED(ggml_geglu_quick)
GGNB_CONSTRUCTOR(ggml_glu, (Context * c, Tensor* a, int op, bool swapped), (c, a, op, swapped))
GGNB_CONSTRUCTOR(ggml_glu_split, (Context * c, Tensor* a, Tensor* b, int op), (c, a, b, op))
GGNB_CONSTRUCTOR(ggml_swiglu_oai, (Context * c, Tensor* a, Tensor* b, float alpha, float limit),
                 (c, a, b, alpha, limit))
GGNB_CONSTRUCTOR(ggml_swiglu_clamp, (Context * c, Tensor* a, Tensor* b, float limit),
                 (c, a, b, limit))
