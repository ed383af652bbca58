#include "options.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "process.h"

namespace ggnb {
namespace {

// A variable that holds a list ends each item with a newline.
std::optional<std::vector<std::string>> lines(const char* variable) {
  const char* text = std::getenv(variable);
  if (!text) return {};
  std::vector<std::string> items;
  std::string_view rest = text;
  for (size_t end; (end = rest.find('\n')) != rest.npos; rest.remove_prefix(end + 1)) {
    items.emplace_back(rest.substr(0, end));
  }
  return items;
}

std::optional<std::vector<Progression>> numbers(const char* variable) {
  auto items = lines(variable);
  if (!items) return {};
  std::vector<Progression> progressions;
  for (std::string& item : *items) {
    char* rest = item.data();
    auto next = [&] { return std::strtoull(rest, &rest, 10); };
    progressions.push_back({next(), next(), std::max(next(), 1ull)});
  }
  return progressions;
}

std::string text(const char* variable) {
  const char* value = std::getenv(variable);
  return value ? value : "";
}

uint64_t number(const char* variable) {
  const char* value = std::getenv(variable);
  return value ? std::strtoull(value, nullptr, 10) : UINT64_MAX;
}

}  // namespace

bool contains(const std::vector<Progression>& numbers, uint64_t number) {
  return std::any_of(numbers.begin(), numbers.end(), [&](const Progression& p) {
    return p.start <= number && number < p.stop && (number - p.start) % p.step == 0;
  });
}

Options Options::from_environment() {
  Options options;
  options.path = text("GGNB_RECORD_PATH");
  options.draft = text("GGNB_RECORD_DRAFT");
  options.pace = text("GGNB_RECORD_PACE");
  options.preload = other_preloads();
  options.reach = number("GGNB_RECORD_REACH");
  options.inode = number("GGNB_RECORD_INODE");
  options.max_size = number("GGNB_RECORD_MAX_SIZE");
  options.first = number("GGNB_RECORD_FIRST");
  if (text("GGNB_RECORD_MODE") == "structure") options.mode = Mode::kStructure;
  if (text("GGNB_RECORD_MODE") == "flight") options.mode = Mode::kFlight;
  options.embed_weights = text("GGNB_RECORD_EMBED") == "1";
  options.fused = text("GGNB_RECORD_FUSED") == "1";
  options.keep = lines("GGNB_RECORD_KEEP");
  options.layers = numbers("GGNB_RECORD_LAYERS");
  options.evaluations = numbers("GGNB_RECORD_EVALUATIONS");
  return options;
}

}  // namespace ggnb
