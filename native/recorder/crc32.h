#pragma once

#include <cstddef>
#include <cstdint>

namespace ggnb {

// zlib's CRC-32 of `size` bytes, continuing from `crc`.
uint32_t crc32(const void* data, size_t size, uint32_t crc = 0);

}  // namespace ggnb
