# The preload library. It is linked to neither ggml nor Python.
cmake_minimum_required(VERSION 3.18)
project(ggnb_recorder LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  return()
endif()

add_library(ggnb_recorder MODULE
  changes.cpp crc32.cpp evaluation.cpp file.cpp follower.cpp footprint.cpp ggml.cpp graph.cpp
  hooks.cpp live.cpp mappings.cpp memory.cpp options.cpp origin_hooks.cpp origins.cpp process.cpp
  requests.cpp rerun.cpp selection.cpp session.cpp stats.cpp stepping.cpp symbols.cpp values.cpp
  warmup.cpp weight_hooks.cpp weights.cpp witness.cpp)
set_target_properties(ggnb_recorder PROPERTIES
  CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden)
target_compile_options(ggnb_recorder PRIVATE -Wall -Wextra -ffunction-sections -fdata-sections)

find_package(Threads REQUIRED)
target_link_libraries(ggnb_recorder PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(ggnb_recorder PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map" "LINKER:--gc-sections")

# A shared libstdc++ would be loaded first, and displace a newer one that the program brings.
# libgcc stays shared: exceptions that pass through the hooks need one unwinder.
include(CheckLinkerFlag)
check_linker_flag(CXX -static-libstdc++ GGNB_HAS_STATIC_LIBSTDCXX)
if(GGNB_HAS_STATIC_LIBSTDCXX)
  target_link_options(ggnb_recorder PRIVATE -static-libstdc++)
else()
  message(WARNING "No static libstdc++: programs that bring a newer one may fail when recorded.")
endif()

install(TARGETS ggnb_recorder LIBRARY DESTINATION ggnb)
