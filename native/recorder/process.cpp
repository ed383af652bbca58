#include "process.h"

#include <unistd.h>

#include <cstdlib>
#include <map>
#include <string_view>

namespace ggnb {
namespace {

// A run with a preload, such as a planted fault, has its records where a run without it has.
constexpr size_t kPreloadRoom = 256;

bool starts_with(std::string_view text, std::string_view start) {
  return text.substr(0, start.size()) == start;
}

// As they are at the first evaluation: a program may set them before it loads a backend.
const std::map<std::string, std::string>& switches() {
  static const auto* const found = [] {
    auto* variables = new std::map<std::string, std::string>;
    for (char** entry = environ; entry && *entry; ++entry) {
      const std::string_view text = *entry, name = text.substr(0, text.find('='));
      const bool wanted = starts_with(name, "GGML_") || name == "VK_ICD_FILENAMES";
      if (wanted && name != text) variables->emplace(name, text.substr(name.size() + 1));
    }
    return variables;
  }();
  return *found;
}

// Integrated GPUs took the accelerators' number in September 2025.
const char* device_type(int number, std::string_view backend) {
  if (number == 2 && (backend == "BLAS" || backend == "AMX" || backend == "zDNN")) return "accel";
  constexpr const char* kTypes[] = {"cpu", "gpu", "igpu", "accel", "meta"};
  return number >= 0 && number < 5 ? kTypes[number] : "";
}

}  // namespace

std::string other_preloads() {
  const char* variable = std::getenv("LD_PRELOAD");
  const std::string_view own = path_of(reinterpret_cast<const void*>(&other_preloads));
  std::string others;
  for (std::string_view rest = variable ? variable : ""; !rest.empty();) {
    const std::string_view entry = rest.substr(0, rest.find_first_of(" :"));
    rest.remove_prefix(std::min(entry.size() + 1, rest.size()));
    if (!entry.empty() && entry != own) others.append(others.empty() ? "" : " ").append(entry);
  }
  return others;
}

void describe_build(const Api& api, const std::string& preload, Json& json) {
  if (api.ggml_version) json.field("version", api.ggml_version());
  if (api.ggml_commit) json.field("commit", api.ggml_commit());
  json.field("library", api.folder).field("preload", preload);
  json.pad(-preload.size() % kPreloadRoom + (preload.empty() ? kPreloadRoom : 0));
  json.key("env").open('{');
  for (const auto& [name, value] : switches()) json.field(name, value);
  json.close('}');
}

void describe_device(const Api& api, Backend* backend, Json& json) {
  const bool can_ask =
      api.ggml_backend_get_device && api.ggml_backend_dev_description && api.ggml_backend_dev_type;
  Device* device = backend && can_ask ? api.ggml_backend_get_device(backend) : nullptr;
  const char* description = device ? api.ggml_backend_dev_description(device) : nullptr;
  const int type = device ? api.ggml_backend_dev_type(device) : backend ? -1 : 0;
  json.field("description", description ? description : "");
  json.field("type", device_type(type, backend ? api.ggml_backend_name(backend) : ""));
}

}  // namespace ggnb
