#include "core/routines.h"

#include <atomic>

#include "core/error.h"
#include "core/processor.h"

namespace ggnb {

#define GGNB_DECLARE(target)       \
  namespace target {               \
  extern const Routines kRoutines; \
  }
GGNB_DECLARE(baseline)
GGNB_DECLARE(avx2)
GGNB_DECLARE(avxvnni)
GGNB_DECLARE(avx512)
GGNB_DECLARE(neon)

namespace {

std::vector<const Routines*> supported() {
#ifdef GGNB_EMULATED
  [[maybe_unused]] const Abilities can{true, true, true, true};
#else
  [[maybe_unused]] const Abilities can = abilities();
#endif
  std::vector<const Routines*> found{&baseline::kRoutines};
#ifdef GGNB_HAS_avx2
  if (can.avx2) found.push_back(&avx2::kRoutines);
#endif
#ifdef GGNB_HAS_avxvnni
  if (can.avxvnni) found.push_back(&avxvnni::kRoutines);
#endif
#ifdef GGNB_HAS_avx512
  if (can.avx512) found.push_back(&avx512::kRoutines);
#endif
#ifdef GGNB_HAS_neon
  if (can.neon) found.push_back(&neon::kRoutines);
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
