# Each library comes from the system if it is there, and from a pinned release if not.
include(FetchContent)

function(anyfp4_dependency package version repository tag)
  find_package(${package} ${version} CONFIG QUIET)
  if(${package}_FOUND)
    return()
  endif()
  message(STATUS "anyfp4: fetching ${repository} ${tag}")
  FetchContent_Declare(${package}
    URL https://github.com/${repository}/archive/refs/tags/${tag}.tar.gz
    DOWNLOAD_EXTRACT_TIMESTAMP ON SYSTEM)
  FetchContent_MakeAvailable(${package})
endfunction()

set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
set(HWY_ENABLE_CONTRIB OFF)
set(HWY_ENABLE_EXAMPLES OFF)
set(HWY_ENABLE_INSTALL OFF)
set(HWY_ENABLE_TESTS OFF)
set(FMT_INSTALL OFF)
set(INSTALL_GTEST OFF)

find_package(OpenMP REQUIRED COMPONENTS CXX)
anyfp4_dependency(fmt 9 fmtlib/fmt 11.1.4)
anyfp4_dependency(nlohmann_json 3.11 nlohmann/json v3.11.3)
anyfp4_dependency(CLI11 2.1 CLIUtils/CLI11 v2.4.2)
anyfp4_dependency(hwy 1.0 google/highway 1.2.0)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()
if(ANYFP4_TESTS)
  anyfp4_dependency(GTest 1.12 google/googletest v1.15.2)
endif()
