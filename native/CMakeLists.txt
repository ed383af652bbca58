# The module ggnb._native. This folder also configures alone, as the tests do to build their driver.
cmake_minimum_required(VERSION 3.18)
project(ggnb_native LANGUAGES CXX)

set(GGNB_DRIVER "" CACHE STRING "Sources of a program to build in place of the Python module")

set(GGNB_INTRINSICS "" CACHE STRING "A header that emulates x86's intrinsics, for tests")
set(GGNB_TARGETS avx2 avxvnni avx512 neon CACHE STRING "The targets to build besides the baseline")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
include(CheckCXXSourceCompiles)
find_package(Threads REQUIRED)

# A multiply and an add are fused only where the code says so, which keeps roundings predictable.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})

file(GLOB plain_sources CONFIGURE_DEPENDS core/*.cpp kernels/*.cpp quants/*.cpp)
file(GLOB simd_sources CONFIGURE_DEPENDS simd/*.cpp)

add_library(ggnb_plain OBJECT ${plain_sources})
target_precompile_headers(ggnb_plain PRIVATE
  <algorithm> <array> <cmath> <functional> <memory> <stdexcept> <string> <vector>)
set(objects ggnb_plain)

# Compiles simd/ once more, into the namespace ggnb::<name>. See core/inline.h for what it may call.
macro(add_simd_target name)
  add_library(ggnb_${name} OBJECT ${simd_sources})
  target_compile_definitions(ggnb_${name} PRIVATE GGNB_TARGET=${name} GGNB_IS_${name})
  target_compile_options(ggnb_${name} PRIVATE ${ARGN})
  set_property(SOURCE core/routines.cpp APPEND PROPERTY COMPILE_DEFINITIONS GGNB_HAS_${name})
  list(APPEND objects ggnb_${name})
endmacro()

# Adds a target unless the compiler or its assembler is too old for `intrinsic`, which takes three
# vectors of the type `vector`.
macro(add_x86_target name vector intrinsic)
  if(${name} IN_LIST GGNB_TARGETS AND GGNB_INTRINSICS)
    add_simd_target(${name} -Wno-psabi "-DGGNB_INTRINSICS=\"${GGNB_INTRINSICS}\"")
    set_property(SOURCE core/routines.cpp APPEND PROPERTY COMPILE_DEFINITIONS GGNB_EMULATED)
  elseif(${name} IN_LIST GGNB_TARGETS)
    string(JOIN " " CMAKE_REQUIRED_FLAGS -mavx2 -mfma -mf16c ${ARGN})
    check_cxx_source_compiles("#include <immintrin.h>
      ${vector} v[3];
      int main() { v[0] = ${intrinsic}(v[0], v[1], v[2]); }" GGNB_CAN_BUILD_${name})
    unset(CMAKE_REQUIRED_FLAGS)
    if(GGNB_CAN_BUILD_${name})
      add_simd_target(${name} -mavx2 -mfma -mf16c ${ARGN})
    endif()
  endif()
endmacro()

set_property(SOURCE core/routines.cpp PROPERTY SKIP_PRECOMPILE_HEADERS ON)
set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()
add_simd_target(baseline)
if(processor MATCHES "^(x86_64|amd64|AMD64)$")
  add_x86_target(avx2 __m256 _mm256_fmadd_ps)
  add_x86_target(avxvnni __m256i _mm256_dpbusd_epi32 -mavxvnni)
  add_x86_target(avx512 __m512i _mm512_dpbusd_epi32
    -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
elseif(processor MATCHES "^(aarch64|arm64)$" AND neon IN_LIST GGNB_TARGETS)
  add_simd_target(neon -march=armv8.2-a+dotprod)
endif()

if(GGNB_DRIVER)
  add_executable(driver ${GGNB_DRIVER})
  target_link_libraries(driver PRIVATE ${objects} Threads::Threads)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_native NO_EXTRAS module.cpp recorder/crc32.cpp)
  target_link_libraries(_native PRIVATE ${objects} Threads::Threads)
  install(TARGETS _native LIBRARY DESTINATION ggnb)
endif()
