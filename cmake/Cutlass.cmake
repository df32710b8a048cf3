# Sets ANYFP4_CUTLASS_INCLUDE, or leaves it empty if CUTLASS can't be had or isn't wanted.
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

# conda-forge's package is the headers alone, 1 MB, and serves any host.
set(package cutlass-4.3.5-h7bcfba5_0)
set(folder ${PROJECT_BINARY_DIR}/_deps/${package})
if(NOT EXISTS ${folder}/unpacked)
  message(STATUS "anyfp4: fetching ${package}")
  file(DOWNLOAD https://conda.anaconda.org/conda-forge/linux-64/${package}.conda
    ${folder}/package.zip STATUS status INACTIVITY_TIMEOUT 30)
  file(SHA256 ${folder}/package.zip hash)
  if(NOT hash STREQUAL 7e2e8bab1ccf86e34f894d3d6d96a1c75edbbffd51b0aac0c71431355b409baa)
    message(WARNING "anyfp4: CUTLASS could not be fetched (${status}), so this build has no native "
      "kernels for SM100, SM103 and SM110. Set NvidiaCutlass_ROOT to a copy of 4.3.5 or later.")
    return()
  endif()
  file(ARCHIVE_EXTRACT INPUT ${folder}/package.zip DESTINATION ${folder})
  file(ARCHIVE_EXTRACT INPUT ${folder}/pkg-${package}.tar.zst DESTINATION ${folder})
  file(TOUCH ${folder}/unpacked)
endif()
set(ANYFP4_CUTLASS_INCLUDE ${folder}/include)
