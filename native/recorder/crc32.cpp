#include "crc32.h"

#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ggnb {
namespace {

// `of[k][b]` is the remainder of byte b followed by k zero bytes.
struct Tables {
  uint32_t of[8][256] = {};

  constexpr Tables() {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t remainder = byte;
      for (int bit = 0; bit < 64; ++bit) {
        remainder = remainder >> 1 ^ (remainder & 1 ? 0xEDB88320 : 0);
        if (bit % 8 == 7) of[bit / 8][byte] = remainder;
      }
    }
  }
};
constexpr Tables kTables;

uint32_t by_table(const uint8_t* bytes, size_t size, uint32_t state) {
  for (; size >= 8; bytes += 8, size -= 8) {
    uint64_t word;
    std::memcpy(&word, bytes, 8);
    word ^= state;
    state = 0;
#pragma GCC unroll 8
    for (int k = 0; k < 8; ++k) state ^= kTables.of[7 - k][word >> 8 * k & 255];
  }
  while (size--) state = state >> 8 ^ kTables.of[0][(state ^ *bytes++) & 255];
  return state;
}

#if defined(__x86_64__)
// x to this power, modulo the polynomial, reflected and placed for a carry-less multiplication.
constexpr int64_t power(int exponent) {
  uint32_t remainder = 0x80000000;
  while (exponent--) remainder = remainder >> 1 ^ (remainder & 1 ? 0xEDB88320 : 0);
  return int64_t{remainder} << 1;
}

// Carry-less multiplication moves four 16-byte lanes 64 bytes forward at a time, leaving 64 bytes
// with the same remainder as the whole. `size` is a positive multiple of 64.
__attribute__((target("pclmul"))) uint32_t by_folding(const uint8_t* bytes, size_t size,
                                                      uint32_t state) {
  constexpr int64_t kHigh = power(512 - 32), kLow = power(512 + 32);
  const __m128i powers = _mm_set_epi64x(kHigh, kLow);
  __m128i lanes[4];
  std::memcpy(lanes, bytes, 64);
  lanes[0] ^= _mm_cvtsi32_si128(static_cast<int>(state));
  for (size_t at = 64; at < size; at += 64) {
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) {
      lanes[k] = _mm_clmulepi64_si128(lanes[k], powers, 0x00) ^
                 _mm_clmulepi64_si128(lanes[k], powers, 0x11) ^
                 _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes + at) + k);
    }
  }
  uint8_t rest[64];
  std::memcpy(rest, lanes, 64);
  return by_table(rest, 64, 0);
}

// The same with sixteen lanes, for a multiple of 256 bytes.
__attribute__((target("avx2,vpclmulqdq"))) uint32_t by_wide_folding(const uint8_t* bytes,
                                                                    size_t size, uint32_t state) {
  constexpr int64_t kHigh = power(2048 - 32), kLow = power(2048 + 32);
  const __m256i powers = _mm256_set_epi64x(kHigh, kLow, kHigh, kLow);
  __m256i lanes[8];
  std::memcpy(lanes, bytes, 256);
  lanes[0] ^= _mm256_set_epi64x(0, 0, 0, state);
  for (size_t at = 256; at < size; at += 256) {
    _mm_prefetch(bytes + at + 4096, _MM_HINT_T1);  // the processor's own stops at a page's end
#pragma GCC unroll 8
    for (int k = 0; k < 8; ++k) {
      lanes[k] = _mm256_clmulepi64_epi128(lanes[k], powers, 0x00) ^
                 _mm256_clmulepi64_epi128(lanes[k], powers, 0x11) ^
                 _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes + at) + k);
    }
  }
  uint8_t rest[256];
  std::memcpy(rest, lanes, 256);
  _mm256_zeroupper();
  return by_folding(rest, 256, 0);
}
#endif

}  // namespace

uint32_t crc32(const void* data, size_t size, uint32_t crc) {
  const auto* bytes = static_cast<const uint8_t*>(data);
  uint32_t state = ~crc;
#if defined(__x86_64__)
  if (size >= 2048 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq")) {
    state = by_wide_folding(bytes, size / 256 * 256, state);
    bytes += size / 256 * 256;
    size %= 256;
  }
  if (size >= 256 && __builtin_cpu_supports("pclmul")) {
    state = by_folding(bytes, size / 64 * 64, state);
    bytes += size / 64 * 64;
    size %= 64;
  }
#endif
  return ~by_table(bytes, size, state);
}

}  // namespace ggnb
