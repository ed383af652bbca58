// Which parts of this process's memory are files themselves, so that they need not be read twice.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "io.h"

namespace ggnb {

// As they are when it is first asked.
class Mappings {
 public:
  // Whether `bytes` are the pages of the file at `path`, from `offset` on.
  bool shows(Span bytes, const std::string& path, uint64_t offset);

 private:
  struct Shared {
    uintptr_t start, end;
    uint64_t offset;
    std::string path;  // that of a file which has been removed or replaced ends in " (deleted)"
  };
  static std::vector<Shared> read();

  std::optional<std::vector<Shared>> shared_;
};

}  // namespace ggnb
