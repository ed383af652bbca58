#include "core/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

namespace ggnb {

int64_t installed_memory() {
  static const int64_t bytes = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  return bytes > 0 ? bytes : int64_t{1} << 44;
}

void require_memory(int64_t bytes) {
  if (bytes < 0 || bytes > installed_memory()) throw std::bad_alloc();
}

Memory allocate(int64_t count, int64_t size) {
  constexpr int64_t kHugePage = 2 << 20;
  int64_t bytes;
  if (__builtin_mul_overflow(count, size, &bytes)) throw std::bad_alloc();
  require_memory(bytes);
  const bool huge = bytes >= 2 * kHugePage;
  void* memory;
  if (posix_memalign(&memory, huge ? kHugePage : 64, std::max<int64_t>(bytes, 1))) {
    throw std::bad_alloc();
  }
#ifdef MADV_HUGEPAGE
  if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return Memory(static_cast<uint8_t*>(memory));
}

}  // namespace ggnb
