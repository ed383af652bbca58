#include "ggml.h"

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

namespace ggnb {
namespace {

constexpr size_t kTensorOverhead = 368;

Dl_info library_of(const void* address) {
  Dl_info info{};
  dladdr(address, &info);
  return info;
}

// `name` in a loaded library or its dependencies. A library that has it stays loaded.
void* find_in(const char* library, const char* name) {
  void* handle = library && *library ? dlopen(library, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  if (!handle) return nullptr;
  void* found = dlsym(handle, name);
  if (found && library_of(found).dli_fbase != library_of(&kTensorOverhead).dli_fbase) return found;
  dlclose(handle);
  return nullptr;
}

// RTLD_NEXT does not see libraries that were loaded with RTLD_LOCAL, as Python loads them.
void* find_anywhere(const char* name) {
  if (void* found = dlsym(RTLD_NEXT, name)) return found;
  std::vector<std::string> libraries;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* list) {
        static_cast<std::vector<std::string>*>(list)->emplace_back(info->dlpi_name);
        return 0;
      },
      &libraries);
  for (const std::string& library : libraries) {
    if (void* found = find_in(library.c_str(), name)) return found;
  }
  return nullptr;
}

// The ggml that `function` is part of, or else the one that `caller` uses.
Api load_api(void* function, void* caller) {
  auto find = [&](const char* name) {
    void* found = find_in(library_of(function).dli_fname, name);
    return found ? found : find_in(library_of(caller).dli_fname, name);
  };
  const bool nearby = find("ggml_init");
  Api api;
#define GGNB_LOAD(name, ...) \
  api.name = reinterpret_cast<decltype(api.name)>(nearby ? find(#name) : find_anywhere(#name));
#define GGNB_NEED(name, ...) \
  if (!api.name) api.missing = #name;
  GGNB_GGML_FUNCTIONS(GGNB_LOAD)
  GGNB_OPTIONAL_FUNCTIONS(GGNB_LOAD)
  GGNB_GGML_FUNCTIONS(GGNB_NEED)
  return api;
}

}  // namespace

void Api::require() const {
  if (missing) throw std::runtime_error(std::string("this ggml has no ") + missing);
  if (ggml_tensor_overhead() != kTensorOverhead) {
    throw std::runtime_error("this ggml's tensor struct has a layout that ggnb does not know");
  }
}

bool Api::knows(Graph* graph) const {
  return graph->nodes == ggml_graph_nodes(graph) && graph->n_nodes == ggml_graph_n_nodes(graph) &&
         graph->size > 0 && graph->leafs == graph->nodes + graph->size;
}

Target resolve(const char* name, void* caller) {
  // A list that only grows needs no lock, which could deadlock with the loader's or with a fork.
  struct Known {
    const char* name;
    void* caller;
    void* function;
    Api api;
    Known* next;
  };
  static std::atomic<Known*> known;
  for (Known* entry = known; entry; entry = entry->next) {
    if (entry->name == name && entry->caller == caller) return {entry->function, &entry->api};
  }
  void* function = dlsym(RTLD_NEXT, name);
  if (!function) function = find_in(library_of(caller).dli_fname, name);
  if (!function) function = find_anywhere(name);
  if (!function) {
    std::fprintf(stderr, "ggnb: the program called %s, which none of its libraries has\n", name);
    std::abort();
  }
  auto* entry = new Known{name, caller, function, load_api(function, caller), known};
  while (!known.compare_exchange_weak(entry->next, entry)) continue;
  dlerror();  // failed look-ups are not the program's errors
  return {function, &entry->api};
}

void* beside(const void* function, const char* name) {
  void* found = find_in(library_of(function).dli_fname, name);
  dlerror();
  return found;
}

std::string_view name_of(const Tensor* tensor) {
  return {tensor->name, strnlen(tensor->name, sizeof tensor->name)};
}

}  // namespace ggnb
