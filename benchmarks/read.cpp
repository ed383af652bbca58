// Brings bytes from memory into a core as fast as it can: one load from each cache line.
#include <cstdint>

// The bytes are cut into `streams` parts, which are read side by side.
extern "C" int read_lines(const uint8_t* bytes, int64_t size, int64_t streams) {
  constexpr int64_t kLine = 64, kAhead = 1024;
  const int64_t part = size / streams;
  int sum = 0;
  for (int64_t at = 0; at < part; at += kLine) {
    for (int64_t stream = 0; stream < streams; ++stream) {
      const uint8_t* line = bytes + stream * part + at;
      __builtin_prefetch(line + kAhead, 0, 2);
      sum += *line;
    }
  }
  return sum;
}
