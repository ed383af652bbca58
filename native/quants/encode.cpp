#include "quants/encode.h"
#include "core/error.h"
namespace ggnb {
void encode(Type, const float*, uint8_t*) { fail("cannot quantise to this type"); }
}  // namespace ggnb
