// Which targets the processor and the operating system can run.
#pragma once

namespace ggnb {

struct Abilities {
  bool avx2, avxvnni, avx512, neon;
};

Abilities abilities();

}  // namespace ggnb
