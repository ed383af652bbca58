// What the functions that the library exports have in common. The loader binds the program's calls
// to those, and each passes its call on.
#pragma once

#include "ggml.h"

#define HOOK extern "C" __attribute__((visibility("default")))

// Declares `real`, the function that the hook stands in for, and `api`, the ggml that it is of.
#define RESOLVE(name)                                                   \
  const Target target = resolve(#name, __builtin_return_address(0));    \
  const auto real = reinterpret_cast<decltype(&name)>(target.function); \
  [[maybe_unused]] const Api& api = *target.api
