#include "core/routines.h"

#include <atomic>

#include "core/error.h"

#if defined(GGNB_HAS_avx2)
#include <cpuid.h>
#elif defined(GGNB_HAS_neon) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ggnb {

namespace baseline {
extern const Routines kRoutines;
}
namespace avx2 {
extern const Routines kRoutines;
}
namespace neon {
extern const Routines kRoutines;
}

namespace {

std::vector<const Routines*> supported() {
  std::vector<const Routines*> found{&baseline::kRoutines};
#if defined(GGNB_HAS_avx2)
  __builtin_cpu_init();
  unsigned a, b, features, d;
  if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &features, &d) &&
      (features & bit_FMA) && (features & bit_F16C)) {
    found.push_back(&avx2::kRoutines);
  }
#elif defined(GGNB_HAS_neon) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon::kRoutines);
#elif defined(GGNB_HAS_neon) && defined(__APPLE__)
  found.push_back(&neon::kRoutines);  // every Mac with an Arm processor has the dot product
#endif
  return found;
}

std::atomic<const Routines*> chosen{supported().back()};

}  // namespace

const Routines& routines() { return *chosen.load(std::memory_order_relaxed); }

std::vector<std::string> targets() {
  std::vector<std::string> names;
  for (const Routines* target : supported()) names.push_back(target->name);
  return names;
}

void use_target(const std::string& name) {
  for (const Routines* target : supported()) {
    if (name == target->name) return chosen.store(target);
  }
  fail("this processor cannot run that target");
}

}  // namespace ggnb
