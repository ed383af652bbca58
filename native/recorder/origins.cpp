#include "origins.h"

#include <dlfcn.h>
#include <unwind.h>

#include <string_view>
#include <utility>

namespace ggnb {
namespace {

// Up to five are the recorder's and ggml's, and a model's graph function is up to six further out.
constexpr size_t kFrames = 16;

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

}  // namespace

Addresses call_stack() {
  Addresses addresses;
  addresses.reserve(kFrames);
  _Unwind_Backtrace(
      [](_Unwind_Context* frame, void* list) {
        auto& found = *static_cast<Addresses*>(list);
        if (const uintptr_t next = _Unwind_GetIP(frame)) found.push_back(next - 1);
        return found.size() < kFrames ? _URC_NO_REASON : _URC_END_OF_STACK;
      },
      &addresses);
  return addresses;
}

Sighting sight(const Api& api, uintptr_t address) {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(address), &info);
  const bool stands_in = info.dli_sname && std::strncmp(info.dli_sname, "ggml_", 5) == 0 &&
                         beside(reinterpret_cast<void*>(api.ggml_init), info.dli_sname);
  return {Loaded::at(address), stands_in};
}

Addresses Origins::unknown(const Addresses& addresses) const {
  Addresses found;
  for (uintptr_t address : addresses) {
    if (!frames_.count(address)) found.push_back(address);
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

void Origins::made(const Tensor* tensor, const Addresses& addresses) {
  auto [entry, is_new] = stacks_.try_emplace(addresses);
  for (size_t i = 0; is_new && i < addresses.size(); ++i) {
    const Frame& frame = frames_.at(addresses[i]);
    if (is_interpreter(frame)) break;
    if (!frame.is_ggml) entry->second.push_back(&frame);
  }
  tensors_[tensor] = entry->second.empty() ? nullptr : &entry->second;
}

void Origins::forget(const void* start, size_t size) {
  const void* end = static_cast<const char*>(start) + size;
  tensors_.erase(tensors_.lower_bound(start), tensors_.lower_bound(end));
}

const Stack* Origins::of(const Tensor* tensor) const {
  const auto found = tensors_.find(tensor);
  return found == tensors_.end() ? nullptr : found->second;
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
