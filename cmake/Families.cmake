# How kernels and their families are built. A kernel is compiled only for the images whose GPUs have
# its instructions.

# Compiles SOURCES for IMAGES into PARENT, which defaults to the library. In the files USED_BY,
# ANYFP4_WITH_<name> says whether there were any images. For SHARED_PTX, see anyfp4_build_for().
function(add_kernels name)
  cmake_parse_arguments(PARSE_ARGV 1 own SHARED_PTX PARENT "SOURCES;IMAGES;DEFINITIONS;USED_BY")
  if(NOT own_PARENT)
    set(own_PARENT anyfp4_core)
  endif()
  string(TOUPPER ANYFP4_WITH_${name} flag)
  set_property(SOURCE ${own_USED_BY} TARGET_DIRECTORY ${own_PARENT} APPEND PROPERTY
    COMPILE_DEFINITIONS ${flag}=$<BOOL:${own_IMAGES}>)
  if(NOT own_IMAGES)
    return()
  endif()
  list(REMOVE_DUPLICATES own_IMAGES)
  if(own_SHARED_PTX)
    list(APPEND own_IMAGES SHARED_PTX)
  endif()
  add_library(anyfp4_${name} OBJECT ${own_SOURCES})
  target_include_directories(anyfp4_${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(anyfp4_${name} SYSTEM PRIVATE ${ANYFP4_CUTLASS_INCLUDE})
  target_compile_definitions(anyfp4_${name} PRIVATE ${own_DEFINITIONS})
  anyfp4_build_for(anyfp4_${name} ${own_IMAGES})
  target_sources(${own_PARENT} PRIVATE $<TARGET_OBJECTS:anyfp4_${name}>)
endfunction()

# A folder's family.cpp defines family(), and is in every build, since any build plans for any GPU.
# Its launcher.cpp defines launcher(). That is left out only if the folder's CMakeLists.txt calls
# launcher_needs() with an empty list of images.
function(add_family name)
  set(launches TRUE)
  add_subdirectory(${name})
  target_sources(anyfp4_core PRIVATE ${name}/family.cpp)
  set(launcher nullptr)
  if(launches)
    target_sources(anyfp4_core PRIVATE ${name}/launcher.cpp)
    set(launcher &${name}::launcher\(\))
  endif()
  set_property(GLOBAL APPEND_STRING PROPERTY ANYFP4_FAMILY_DECLARATIONS
    "namespace ${name} {\nconst Family& family();\nconst Launcher& launcher();\n}\n")
  set_property(GLOBAL APPEND_STRING PROPERTY ANYFP4_FAMILY_LISTINGS
    "      {&${name}::family(), ${launcher}},\n")
endfunction()

macro(launcher_needs)
  if("${ARGN}" STREQUAL "")
    set(launches FALSE PARENT_SCOPE)
  endif()
endmacro()

# Defines all_families(), once they have been added.
function(write_family_list file)
  get_property(declarations GLOBAL PROPERTY ANYFP4_FAMILY_DECLARATIONS)
  get_property(listings GLOBAL PROPERTY ANYFP4_FAMILY_LISTINGS)
  file(CONFIGURE OUTPUT ${file} @ONLY CONTENT [[
#include "plan/registry.h"

namespace anyfp4::core {
@declarations@
const std::vector<Listing>& all_families() {
  static const std::vector<Listing> listings = {
@listings@  };
  return listings;
}
}
]])
endfunction()
