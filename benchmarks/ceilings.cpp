// What a core can do at most: bring bytes from memory, and multiply in its registers.
#include <cstdint>

// One load from each cache line. The bytes are cut into `streams` parts, which are read side by
// side.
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

// So many multiply-adds of f32, in enough chains to hide their latency.
extern "C" int multiply_add(int64_t count, float factor) {
  using Floats = float __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
  constexpr int kChains = 12;
  Floats sums[kChains];
  for (int i = 0; i < kChains; ++i) sums[i] = Floats{} + float(i);
  for (; count > 0; count -= sizeof sums / sizeof factor) {
#pragma GCC unroll 12
    for (Floats& sum : sums) sum = sum * factor + factor;
  }
  for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
  return sums[0][0];
}
