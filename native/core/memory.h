// Aligned memory.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>

namespace ggnb {

struct Free {
  void operator()(uint8_t* memory) const { std::free(memory); }
};
using Memory = std::unique_ptr<uint8_t, Free>;

// Room for `count` items of `size` bytes, not initialised. Throws std::bad_alloc.
Memory allocate(int64_t count, int64_t size = 1);

int64_t installed_memory();

// Throws std::bad_alloc for more than the machine has. The system might grant it, and then end the
// process when the pages are touched.
void require_memory(int64_t bytes);

}  // namespace ggnb
