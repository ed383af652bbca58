#include "core/processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ggnb {

#if defined(__x86_64__)

namespace {

struct Leaf {
  unsigned a, b, c, d;
};

// Zeros for a leaf that the processor does not have.
Leaf cpuid(unsigned leaf, unsigned part = 0) {
  Leaf found{};
  __get_cpuid_count(leaf, part, &found.a, &found.b, &found.c, &found.d);
  return found;
}

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// In XCR0, the registers that the operating system saves when it switches threads.
constexpr unsigned kSavesYmm = 0x06, kSavesZmm = 0xe6;
// Older compilers have no names for these.
constexpr unsigned kAvxVnni = 1 << 4, kAvx512Vnni = 1 << 11;

}  // namespace

Abilities abilities() {
  Abilities can{};
  if (!has_all(cpuid(1).c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return can;
  unsigned saved, upper;
  asm volatile("xgetbv" : "=a"(saved), "=d"(upper) : "c"(0));
  const Leaf extended = cpuid(7);
  can.avx2 = has_all(saved, kSavesYmm) && has_all(extended.b, bit_AVX2);
  can.avxvnni = can.avx2 && extended.a >= 1 && has_all(cpuid(7, 1).a, kAvxVnni);
  can.avx512 = can.avx2 && has_all(saved, kSavesZmm) && has_all(extended.c, kAvx512Vnni) &&
               has_all(extended.b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  return can;
}

#else

Abilities abilities() {
  Abilities can{};
#if defined(__aarch64__) && defined(__linux__)
  can.neon = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  can.neon = true;  // every Mac with an Arm processor has the dot product
#endif
  return can;
}

#endif

}  // namespace ggnb
