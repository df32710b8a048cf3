# Finds nvcc and sets ANYFP4_WITH_CUDA, ANYFP4_WITH_SM90 and ANYFP4_BUILT_IMAGES.
include(CheckLanguage)

set(ANYFP4_WITH_CUDA 0)
set(ANYFP4_WITH_SM90 0)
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
find_package(CUDAToolkit 13 REQUIRED)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake 3.25.1 lacks these two
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(ANYFP4_WITH_CUDA 1)
set(ANYFP4_BUILT_IMAGES ${ANYFP4_GPU_IMAGES})

string(APPEND CMAKE_CUDA_FLAGS " --expt-relaxed-constexpr --compress-mode=size")
if(sm_90 IN_LIST ANYFP4_GPU_IMAGES)
  set(ANYFP4_WITH_SM90 1)
endif()

# Images go by target, so that a kernel for one GPU is never built for another with an empty body.
function(anyfp4_build_for target)
  foreach(image IN LISTS ARGN)
    string(REPLACE "sm_" "compute_" virtual ${image})
    target_compile_options(${target} PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=${virtual},code=${image}>")
  endforeach()
endfunction()
