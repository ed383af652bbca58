// The native code without Python, for builds that Python cannot load. It answers the requests that
// support/native_builds.py sends, on the target that its argument names.
#include <cstdio>

#include "core/program.h"
#include "core/routines.h"
#include "core/stats.h"

using namespace ggnb;

namespace {

void receive(void* to, size_t size) {
  if (std::fread(to, 1, size, stdin) != size) std::exit(0);
}

int64_t number() {
  int64_t value;
  receive(&value, sizeof value);
  return value;
}

std::string text() {
  std::string bytes(number(), 0);
  receive(bytes.data(), bytes.size());
  return bytes;
}

const uint8_t* bytes_in(const std::string& s) { return reinterpret_cast<const uint8_t*>(s.data()); }
Four four() { return {number(), number(), number(), number()}; }
Layout layout() { return {type_named(text()), four(), four(), number()}; }

void answer(const void* data, int64_t size) {
  std::fwrite(&size, sizeof size, 1, stdout);
  if (size) std::fwrite(data, 1, size, stdout);
}

void serve_decode() {
  const Type type = type_named(text());
  const std::string blocks = text();
  std::vector<float> values(blocks.size() / info(type).size * info(type).block);
  Team team(2);
  decode(type, bytes_in(blocks), values.data(), values.size(), team);
  answer(values.data(), values.size() * sizeof(float));
}

void serve_stats() {
  const std::string buffer = text();
  Team team(2);
  const Stats found = stats(layout().over(bytes_in(buffer)), team);
  answer(&found, sizeof found);
}

Step step() {
  Step s{};
  s.op = text();
  std::memcpy(s.params.data(), text().data(), sizeof s.params);
  s.sources.resize(number());
  for (auto& source : s.sources) {
    if (const int64_t buffer = number(); buffer >= 0) source = {buffer, layout()};
  }
  s.over = number(), s.layout = layout(), s.capacity = number(), s.kept = number();
  return s;
}

void serve_run() {
  std::vector<std::string> buffers(number());
  std::vector<Span> given;
  std::vector<int64_t> sizes;
  for (std::string& buffer : buffers) {
    buffer = text();
    sizes.push_back(buffer.size());
    given.push_back({bytes_in(buffer), sizes.back()});
  }
  std::vector<Step> steps(number());
  std::generate(steps.begin(), steps.end(), step);
  const bool rounding = number();
  Team team(number());
  if (steps.empty()) answer(nullptr, 0);
  for (const Result& result : Program(sizes, steps).run(given, rounding, team)) {
    answer(result.buffer.get(), result.buffer ? result.size : 0);
  }
}

}  // namespace

int main(int, char** arguments) {
  use_target(arguments[1]);
  for (;; std::fflush(stdout)) {
    const std::string request = text();
    request == "decode" ? serve_decode() : request == "stats" ? serve_stats() : serve_run();
  }
}
