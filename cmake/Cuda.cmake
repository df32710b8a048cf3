# Finds nvcc, sets ANYFP4_WITH_CUDA, and says which kernels are built for which images.
include(CheckLanguage)

set(ANYFP4_WITH_CUDA 0)
set(ANYFP4_BUILT_IMAGES "")
if(ANYFP4_GPU_IMAGES)
  check_language(CUDA)
endif()
if(NOT ANYFP4_GPU_IMAGES OR NOT CMAKE_CUDA_COMPILER)
  message(STATUS "anyfp4: no nvcc or no GPU image asked for, so this build is CPU-only")
  return()
endif()

# Our own -gencode flags: CMake before 3.31 refuses family targets such as 120f.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
find_package(CUDAToolkit 12.9 REQUIRED)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake 3.25.1 lacks these two
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(ANYFP4_WITH_CUDA 1)
set(ANYFP4_BUILT_IMAGES ${ANYFP4_GPU_IMAGES})

string(APPEND CMAKE_CUDA_FLAGS " --expt-relaxed-constexpr --compress-mode=size")
if(sm_90 IN_LIST ANYFP4_GPU_IMAGES)
  set(ANYFP4_HOPPER_IMAGE sm_90a)
  # For the tests, an H100 runs the kernels of other GPUs.
  if(ANYFP4_TESTS)
    set(ANYFP4_TWIN_IMAGE sm_90)
    set(ANYFP4_PERSISTENT_TWIN_IMAGE sm_90a)  # It moves registers between warps.
    if(ANYFP4_TIMING_TWIN)
      add_compile_definitions(ANYFP4_TIMING_TWIN)
    endif()
  endif()
endif()

# src/plan/device.cpp follows the same rules.
function(anyfp4_images_matching result pattern)
  set(images ${ANYFP4_GPU_IMAGES})
  list(FILTER images INCLUDE REGEX ${pattern})
  set(${result} ${images} PARENT_SCOPE)
endfunction()
anyfp4_images_matching(ANYFP4_SM100_IMAGES "^sm_1[01].[af]$")
anyfp4_images_matching(ANYFP4_SM120_IMAGES "^sm_12.[af]$")
anyfp4_images_matching(ANYFP4_FP8_IMAGES "^sm_12")
if(ANYFP4_GPU_IMAGES MATCHES "sm_8[069]")
  list(APPEND ANYFP4_FP8_IMAGES sm_89)
endif()

# Images go by target, so that a kernel for one GPU is never built for another with an empty body.
# With SHARED_PTX, for code that uses no family's own instructions, a generation's images are all
# assembled from one PTX. That gives the same machine code in two thirds of the time.
function(anyfp4_build_for target)
  cmake_parse_arguments(PARSE_ARGV 1 own SHARED_PTX "" "")
  foreach(image IN LISTS own_UNPARSED_ARGUMENTS)
    string(REPLACE "sm_" "compute_" virtual ${image})
    if(own_SHARED_PTX AND image MATCHES "^sm_8.$")
      set(virtual compute_80)
    elseif(own_SHARED_PTX AND image MATCHES "^(sm_1..)f$")
      set(virtual compute_100)
      set(image ${CMAKE_MATCH_1})
    endif()
    target_compile_options(${target} PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=${virtual},code=${image}>")
  endforeach()
endfunction()
