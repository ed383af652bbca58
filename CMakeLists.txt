cmake_minimum_required(VERSION 3.18...3.31)
project(ggnb LANGUAGES NONE)

option(GGNB_WIDGETS "Build the widgets' JavaScript bundle, which needs Node" ON)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR
    "Building ggnb needs a C++17 compiler, and none was found. Install one with "
    "`apt install g++`, `dnf install gcc-c++` or `xcode-select --install`.")
endif()
enable_language(CXX)

if(GGNB_WIDGETS)
  find_program(NPM npm NO_CMAKE_SYSTEM_PATH)
  if(NOT NPM)
    message(FATAL_ERROR
      "Building ggnb's widgets needs Node.js 20 or newer with npm, and npm was not found. "
      "Install it from https://nodejs.org, or build without widgets by adding "
      "-Ccmake.define.GGNB_WIDGETS=OFF to the pip command.")
  endif()
  # The bundle is built from a copy, so that the source tree stays as it is.
  set(js ${CMAKE_BINARY_DIR}/js)
  set(static ${CMAKE_BINARY_DIR}/static)
  foreach(name build.js package.json package-lock.json tsconfig.json)
    configure_file(js/${name} ${js}/${name} COPYONLY)
  endforeach()
  add_custom_command(OUTPUT ${js}/installed
    COMMAND ${NPM} ci --omit=dev --no-audit --no-fund
    COMMAND ${CMAKE_COMMAND} -E touch installed
    DEPENDS ${js}/package-lock.json
    WORKING_DIRECTORY ${js}
    COMMENT "Installing the widgets' libraries"
    VERBATIM)
  file(GLOB_RECURSE js_sources CONFIGURE_DEPENDS js/src/*)
  add_custom_command(OUTPUT ${static}/widget.js
    COMMAND ${CMAKE_COMMAND} -E rm -rf src ${static}
    COMMAND ${CMAKE_COMMAND} -E copy_directory ${CMAKE_CURRENT_SOURCE_DIR}/js/src src
    COMMAND ${NPM} run build -- ${static}
    DEPENDS ${js_sources} ${js}/installed ${js}/build.js ${js}/package.json ${js}/tsconfig.json
    WORKING_DIRECTORY ${js}
    COMMENT "Bundling the widgets"
    VERBATIM)
  add_custom_target(widgets ALL DEPENDS ${static}/widget.js)
  install(DIRECTORY ${static}/ DESTINATION ggnb/_static)
endif()

add_subdirectory(native)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_subdirectory(native/recorder)
endif()

# `ggnb demo` copies the course from here.
install(DIRECTORY notebooks/ DESTINATION ggnb/_course
  FILES_MATCHING PATTERN "*.ipynb" PATTERN "*.py" PATTERN "*.npz"
  PATTERN ".ipynb_checkpoints" EXCLUDE PATTERN "__pycache__" EXCLUDE)

# Makes Jupyter save a widget's picture in place of a view that would be dead on reopening.
if(DEFINED SKBUILD_DATA_DIR)
  install(FILES js/jupyter/ggnb.json
    DESTINATION ${SKBUILD_DATA_DIR}/etc/jupyter/jupyter_server_config.d)
endif()
