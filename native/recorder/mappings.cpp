#include "mappings.h"

#include <cinttypes>
#include <cstdio>
#include <cstdlib>

namespace ggnb {

std::vector<Mappings::Shared> Mappings::read() {
  std::vector<Shared> found;
  FILE* maps = std::fopen("/proc/self/maps", "re");
  if (!maps) return found;
  char* line = nullptr;
  size_t room = 0;
  for (ssize_t length; (length = getline(&line, &room, maps)) > 0;) {
    Shared one;
    int path = 0;
    const char* format = "%" SCNxPTR "-%" SCNxPTR " r--s %" SCNx64 " %*s %*s %n";
    if (std::sscanf(line, format, &one.start, &one.end, &one.offset, &path) != 3 || !path) continue;
    one.path.assign(line + path, std::max<ssize_t>(length - 1 - path, 0));
    found.push_back(std::move(one));
  }
  std::free(line);
  std::fclose(maps);
  return found;
}

bool Mappings::shows(Span bytes, const std::string& path, uint64_t offset) {
  if (!shared_) shared_ = read();
  const auto start = reinterpret_cast<uintptr_t>(bytes.data);
  return std::any_of(shared_->begin(), shared_->end(), [&](const Shared& one) {
    return one.start <= start && start + bytes.size <= one.end &&
           one.offset + (start - one.start) == offset && one.path == path;
  });
}

}  // namespace ggnb
