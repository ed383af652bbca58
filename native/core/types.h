// ggml's element types. ggnb/_core/types.py has the same table, and a test compares the two.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/inline.h"

namespace ggnb {

// X(name, values in a block, bytes in a block, what ggml rounds activations to for a matmul)
#define GGNB_PLAIN_TYPES(X) \
  X(f32, 1, 4, f32)         \
  X(f16, 1, 2, f32)         \
  X(bf16, 1, 2, bf16)       \
  X(f64, 1, 8, f32)         \
  X(f8_e4m3, 1, 1, f32)     \
  X(i8, 1, 1, f32)          \
  X(i16, 1, 2, f32)         \
  X(i32, 1, 4, f32)         \
  X(i64, 1, 8, f32)

#define GGNB_BLOCK_TYPES(X) \
  X(q1_0, 128, 18, q8_0)    \
  X(q2_0, 64, 18, q8_0)     \
  X(q4_0, 32, 18, q8_0)     \
  X(q4_1, 32, 20, q8_1)     \
  X(q5_0, 32, 22, q8_0)     \
  X(q5_1, 32, 24, q8_1)     \
  X(q8_0, 32, 34, q8_0)     \
  X(q8_1, 32, 36, q8_1)     \
  X(q2_K, 256, 84, q8_K)    \
  X(q3_K, 256, 110, q8_K)   \
  X(q4_K, 256, 144, q8_K)   \
  X(q5_K, 256, 176, q8_K)   \
  X(q6_K, 256, 210, q8_K)   \
  X(q8_K, 256, 292, q8_K)   \
  X(iq1_s, 256, 50, q8_K)   \
  X(iq1_m, 256, 56, q8_K)   \
  X(iq2_xxs, 256, 66, q8_K) \
  X(iq2_xs, 256, 74, q8_K)  \
  X(iq2_s, 256, 82, q8_K)   \
  X(iq3_xxs, 256, 98, q8_K) \
  X(iq3_s, 256, 110, q8_K)  \
  X(iq4_nl, 32, 18, q8_0)   \
  X(iq4_xs, 256, 136, q8_K) \
  X(tq1_0, 256, 54, q8_K)   \
  X(tq2_0, 256, 66, q8_K)   \
  X(mxfp4, 32, 17, q8_0)    \
  X(nvfp4, 64, 36, q8_0)

#define GGNB_ENUMERATOR(name, ...) name,
enum class Type { GGNB_PLAIN_TYPES(GGNB_ENUMERATOR) GGNB_BLOCK_TYPES(GGNB_ENUMERATOR) };
#undef GGNB_ENUMERATOR

struct TypeInfo {
  const char* name;
  int block, size;
  Type dot;
};

#define GGNB_INFO(name, block, size, dot) {#name, block, size, Type::dot},
inline constexpr TypeInfo kTypes[] = {GGNB_PLAIN_TYPES(GGNB_INFO) GGNB_BLOCK_TYPES(GGNB_INFO)};
#undef GGNB_INFO

constexpr int kTypeCount = sizeof kTypes / sizeof *kTypes;
constexpr int kLargestBlock = 256;  // every block's length divides it

GGNB_INLINE constexpr const TypeInfo& info(Type type) { return kTypes[static_cast<int>(type)]; }
GGNB_INLINE constexpr bool is_quantised(Type type) { return info(type).block > 1; }
GGNB_INLINE constexpr bool is_integer(Type type) { return type >= Type::i8 && type <= Type::i64; }

// The bytes that `count` values take.
GGNB_INLINE constexpr int64_t bytes_of(Type type, int64_t count) {
  return is_quantised(type) ? count / info(type).block * info(type).size : count * info(type).size;
}

// Fails for a name that is not in the table.
Type type_named(std::string_view name);

}  // namespace ggnb
