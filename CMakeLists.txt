cmake_minimum_required(VERSION 3.25)
project(anyfp4 VERSION 0.1.0 LANGUAGES C CXX)

# sm_80 also loads on SM86 and SM89, and each "f" image on its whole family. The PTX is for later
# GPUs.
set(ANYFP4_ALL_IMAGES sm_80 sm_87 sm_90 sm_100f sm_110f sm_120f compute_90)
set(ANYFP4_GPU_IMAGES "${ANYFP4_ALL_IMAGES}" CACHE STRING
    "The GPU code to build, oldest first; empty for a CPU-only build")
option(ANYFP4_CUTLASS "Use CUTLASS, for the native kernels of SM100, SM103 and SM110" ON)
option(ANYFP4_TESTS "Build the tests" OFF)
option(ANYFP4_TIMING_TWIN "With the tests: SM120's twins keep its pace, and give wrong results" OFF)
option(ANYFP4_FUZZ "Build the fuzzer, which needs Clang" OFF)
option(ANYFP4_PYTHON "Build the Python extension" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/Cuda.cmake)
include(cmake/Cutlass.cmake)
include(cmake/Dependencies.cmake)

# Designated initializers leave fields to their defaults on purpose.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

add_subdirectory(src)
add_subdirectory(cli)
add_subdirectory(integrations/tensorrt)
if(ANYFP4_PYTHON)
  add_subdirectory(python)
endif()
if(ANYFP4_TESTS)
  enable_testing()
  add_subdirectory(bench)
  add_subdirectory(tests)
endif()
if(ANYFP4_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
if(NOT SKBUILD)
  include(cmake/Install.cmake)
endif()
