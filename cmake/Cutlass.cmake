# Sets ANYFP4_CUTLASS_INCLUDE, or leaves it empty if CUTLASS can't be had or isn't wanted.
include(${CMAKE_CURRENT_LIST_DIR}/Fetch.cmake)

set(ANYFP4_CUTLASS_INCLUDE "")
if(NOT ANYFP4_CUTLASS OR NOT (ANYFP4_SM100_IMAGES OR ANYFP4_TWIN_IMAGE))
  return()
endif()

# Earlier releases lack a fix for small tensors, and can choose more stages than fit.
find_package(NvidiaCutlass 4.3.5 CONFIG QUIET)
if(NvidiaCutlass_FOUND)
  get_target_property(ANYFP4_CUTLASS_INCLUDE nvidia::cutlass::cutlass INTERFACE_INCLUDE_DIRECTORIES)
  return()
endif()

anyfp4_fetch(cutlass cutlass 4.3.5 linux-64)
if(cutlass)
  set(ANYFP4_CUTLASS_INCLUDE ${cutlass}/include)
else()
  message(WARNING "anyfp4: ${cutlass_ERROR}\nThis build has no native kernels for SM100, SM103 and "
    "SM110. Set NvidiaCutlass_ROOT to a copy of 4.3.5 or later.")
endif()
