#include "origins.h"

#include <dlfcn.h>
#include <unwind.h>

#include <algorithm>
#include <string_view>
#include <utility>

namespace ggnb {
namespace {

// Up to five are the recorder's and ggml's, and a model's graph function is up to six further out.
constexpr size_t kFrames = 16;
constexpr size_t kMostSites = 1 << 12;  // each new thread brings its own

bool is_ggml_library(std::string_view path) {
  const std::string_view name = path.substr(path.rfind('/') + 1);
  for (std::string_view own : {"libggml.", "libggml-base.", "libggml-cpu", "libggnb_recorder."}) {
    if (name.substr(0, own.size()) == own) return true;
  }
  return false;
}

// Beyond a foreign function interface there is only an interpreter.
bool is_interpreter(const Frame& frame) {
  const Module* module = frame.location.module;
  return frame.function.rfind("ffi_", 0) == 0 ||
         (module && module->path.find("/libffi") != std::string::npos);
}

// What stays as it is while a constructor goes on to permute the axes and to set the op.
uint64_t likeness_of(const Tensor* tensor) {
  if (tensor->view_src) return reinterpret_cast<uintptr_t>(tensor->view_src);
  uint64_t size = 1;
  for (int64_t length : tensor->ne) size *= length;
  return size << 8 ^ tensor->type;
}

}  // namespace

Returns call_stack(Site site) {
  std::pair<const void*, Returns> search = {site.first, {}};
  _Unwind_Backtrace(
      [](_Unwind_Context* frame, void* data) {
        auto& [start, found] = *static_cast<decltype(search)*>(data);
        const uintptr_t address = _Unwind_GetIP(frame);
        // On x86 a call leaves its return address just below the caller's stack pointer.
        const uintptr_t* slot = reinterpret_cast<const uintptr_t*>(_Unwind_GetCFA(frame)) - 1;
        if (address && slot >= start) found.push_back({address, *slot == address ? slot : nullptr});
        return found.size() < kFrames ? _URC_NO_REASON : _URC_END_OF_STACK;
      },
      &search);
  return search.second;
}

Sighting sight(const Api& api, uintptr_t address) {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(address), &info);
  const bool stands_in = info.dli_sname && std::strncmp(info.dli_sname, "ggml_", 5) == 0 &&
                         beside(reinterpret_cast<void*>(api.ggml_init), info.dli_sname);
  return {Loaded::at(address), stands_in};
}

// Each return address tells the size of a frame, and so that the next slot is a return address too.
bool Origins::made_as_before(const Tensor* tensor, Site site) {
  const auto found = seen_.find(site);
  if (found == seen_.end()) return false;
  for (const auto& [returns, stack] : found->second) {
    auto holds = [](const Return& one) { return *one.slot == one.address; };
    if (!std::all_of(returns.begin(), returns.end(), holds)) continue;
    tensors_[tensor] = {stack, likeness_of(tensor)};
    return true;
  }
  return false;
}

Addresses Origins::unknown(const Returns& returns) const {
  Addresses found;
  for (const Return& one : returns) {
    if (!frames_.count(one.address - 1)) found.push_back(one.address - 1);
  }
  return found;
}

void Origins::learn(uintptr_t address, const Sighting& sighting) {
  Frame frame = {"", {nullptr, 0}, sighting.stands_in || is_ggml_library(sighting.loaded.name)};
  if (!frame.is_ggml) frame.location = symbols_.locate(address, sighting.loaded);
  if (const Module* module = frame.location.module) {
    frame.function = demangled(module->function_at(frame.location.address));
  }
  frames_.emplace(address, std::move(frame));
}

void Origins::made(const Tensor* tensor, Site site, const Returns& returns) {
  Addresses addresses;
  for (const Return& one : returns) addresses.push_back(one.address - 1);
  auto [entry, is_new] = stacks_.try_emplace(addresses);
  for (size_t i = 0; is_new && i < addresses.size(); ++i) {
    const Frame& frame = frames_.at(addresses[i]);
    if (is_interpreter(frame)) break;
    if (!frame.is_ggml) entry->second.push_back(&frame);
  }
  const Stack* stack = entry->second.empty() ? nullptr : &entry->second;
  tensors_[tensor] = {stack, likeness_of(tensor)};
  auto is_found = [](const Return& one) { return one.slot; };
  if (returns.empty() || !std::all_of(returns.begin(), returns.end(), is_found)) return;
  if (seen_.size() > kMostSites) seen_.clear();
  seen_[site].emplace_back(returns, stack);
}

void Origins::forget(const void* start, const void* end) {
  if (start < end) tensors_.erase(tensors_.lower_bound(start), tensors_.lower_bound(end));
}

const Stack* Origins::of(const Tensor* tensor) const {
  const auto found = tensors_.find(tensor);
  const bool is_it = found != tensors_.end() && found->second.likeness == likeness_of(tensor);
  return is_it ? found->second.stack : nullptr;
}

void Origins::describe(const std::vector<const Stack*>& stacks, Json& json) {
  std::unordered_map<const Frame*, size_t> numbers;
  std::vector<const Frame*> frames;
  json.key("stacks").open('[');
  for (const Stack* stack : stacks) {
    json.open('[');
    for (const Frame* frame : *stack) {
      const auto [entry, is_new] = numbers.emplace(frame, frames.size());
      if (is_new) frames.push_back(frame);
      json.value(entry->second);
    }
    json.close(']');
  }
  json.close(']').key("frames").open('[');
  for (const Frame* frame : frames) {
    json.open('[').value(frame->function);
    const auto [module, address] = frame->location;
    if (module && module->has_lines) {
      json.value(module->path).value(address);
      if (described_.insert(frame).second) unasked_[module].push_back(address);
    }
    json.close(']');
  }
  json.close(']');
}

void Origins::ask_for_lines(File& file) {
  for (const auto& [module, addresses] : std::exchange(unasked_, {})) {
    Json note;
    note.open('{').key("code").open('{').field("path", module->path).field("size", module->size);
    note.field("time", module->time).list("addresses", addresses).close('}').close('}');
    file.append("NOTE", {note.text()});
  }
}

}  // namespace ggnb
