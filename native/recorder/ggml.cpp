#include "ggml.h"

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace ggnb {
namespace {

constexpr size_t kTensorOverhead = 304;  // besides the name
constexpr size_t kLists = 251;           // for the few hundred places that call a hook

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

// A list that only grows needs no lock, which could deadlock with the loader's or with a fork.
template <class Item>
class GrowingList {
 public:
  template <class Test>
  const Item* find(Test&& test) const {
    for (const Link* link = first_; link; link = link->next) {
      if (test(link->item)) return &link->item;
    }
    return nullptr;
  }

  const Item* add(Item item) {
    auto* link = new Link{std::move(item), first_};
    while (!first_.compare_exchange_weak(link->next, link)) continue;
    return &link->item;
  }

 private:
  struct Link {
    Item item;
    Link* next;
  };
  std::atomic<Link*> first_{nullptr};
};

std::string folder_of(const void* function) {
  const std::unique_ptr<char, void (*)(void*)> real(realpath(path_of(function), nullptr),
                                                    std::free);
  const std::string path = real ? real.get() : "";
  return path.substr(0, path.rfind('/'));
}

// Whether the name starts where `Tensor` has it, and takes all the room that the size leaves.
bool has_known_tensors(const Api& api) {
  const size_t room = api.ggml_tensor_overhead() - kTensorOverhead;
  if (room < sizeof(Tensor::name) || room > kLongestName) return false;
  std::vector<Tensor> blank(kLongestName);
  api.ggml_set_name(blank.data(), std::string(kLongestName, 'x').c_str());
  const size_t length = name_of(blank.data()).size() + 1;
  return blank[0].data == nullptr && length <= room && room - length < 16;  // it is padded to that
}

// The ggml that `function` is part of, or else the one that `caller` uses.
const Api* api_of(void* function, void* caller) {
  const char *own = path_of(function), *callers = path_of(caller);
  auto near = [&](const char* name) {
    void* found = find_in(own, name);
    return found ? found : find_in(callers, name);
  };
  void* init = near("ggml_init");
  const bool nearby = init;
  if (!nearby) init = find_anywhere("ggml_init");
  static GrowingList<Api> loaded;
  void* overhead = near("ggml_tensor_overhead");  // a library may stand in for a part of ggml
  auto is_it = [&](const Api& api) {
    return reinterpret_cast<void*>(api.ggml_init) == init &&
           (!overhead || reinterpret_cast<void*>(api.ggml_tensor_overhead) == overhead);
  };
  if (const Api* known = loaded.find(is_it)) return known;
  Api api;
#define GGNB_LOAD(name, ...) \
  api.name = reinterpret_cast<decltype(api.name)>(nearby ? near(#name) : find_anywhere(#name));
#define GGNB_NEED(name, ...) \
  if (!api.name) api.missing = #name;
  GGNB_GGML_FUNCTIONS(GGNB_LOAD)
  GGNB_OPTIONAL_FUNCTIONS(GGNB_LOAD)
  GGNB_GGML_FUNCTIONS(GGNB_NEED)
  api.has_known_tensors = !api.missing && has_known_tensors(api);
  api.folder = folder_of(init);
  return loaded.add(std::move(api));
}

}  // namespace

void Api::require() const {
  if (missing) throw std::runtime_error(std::string("this ggml has no ") + missing);
  if (!has_known_tensors) {
    throw std::runtime_error("this ggml's tensor struct has a layout that ggnb does not know");
  }
}

bool Api::knows(Graph* graph) const {
  return graph->nodes == ggml_graph_nodes(graph) && graph->n_nodes == ggml_graph_n_nodes(graph) &&
         graph->size > 0 && graph->leafs == graph->nodes + graph->size;
}

Target resolve(const char* name, void* caller) {
  struct Known {
    const char* name;
    void* caller;
    Target target;
  };
  static GrowingList<Known> lists[kLists];
  GrowingList<Known>& known = lists[reinterpret_cast<uintptr_t>(caller) % kLists];
  auto is_it = [&](const Known& entry) { return entry.name == name && entry.caller == caller; };
  if (const Known* entry = known.find(is_it)) return entry->target;
  void* function = dlsym(RTLD_NEXT, name);
  if (!function) function = find_in(library_of(caller).dli_fname, name);
  if (!function) function = find_anywhere(name);
  if (!function) {
    std::fprintf(stderr, "ggnb: the program called %s, which none of its libraries has\n", name);
    std::abort();
  }
  const Known* entry = known.add({name, caller, {function, api_of(function, caller)}});
  dlerror();  // failed look-ups are not the program's errors
  return entry->target;
}

void* beside(const void* function, const char* name) {
  void* found = find_in(library_of(function).dli_fname, name);
  dlerror();
  return found;
}

const char* path_of(const void* address) {
  const char* path = library_of(address).dli_fname;
  return path ? path : "";
}

std::string_view name_of(const Tensor* tensor) {
  const char* name = reinterpret_cast<const char*>(tensor) + offsetof(Tensor, name);
  return {name, strnlen(name, kLongestName)};
}

}  // namespace ggnb
