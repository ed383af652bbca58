// For the functions in headers that simd/ calls. An ordinary inline function would be compiled for
// each target under one name, and the linker could hand its AVX-512 copy to all of them.
#pragma once

#define GGNB_INLINED __attribute__((always_inline))  // follows a lambda's parameters
#define GGNB_INLINE inline GGNB_INLINED
