# The GPU code. A kernel is compiled only for the images whose GPUs have its instructions.

target_sources(anyfp4_core PRIVATE
  cuda/backend.cpp cuda/entry_points.cpp cuda/pack.cu cuda/query.cpp cuda/route.cu cuda/rows.cu
  cuda/sm80/launch.cpp cuda/sm90/experts/launch.cpp cuda/sm90/launch.cpp cuda/sm90/tensor_map.cpp
  cuda/sort.cu)
target_link_libraries(anyfp4_core PUBLIC CUDA::cudart_static)
target_sources(anyfp4_harness PRIVATE harness/ceilings.cu)
anyfp4_build_for(anyfp4_core ${ANYFP4_GPU_IMAGES})
anyfp4_build_for(anyfp4_harness ${ANYFP4_GPU_IMAGES})

# Adds SOURCES to `parent` if there are any IMAGES, and sets ANYFP4_WITH_<name> to say whether.
function(add_kernels parent name)
  cmake_parse_arguments(PARSE_ARGV 2 own "" "" "SOURCES;IMAGES;DEFINITIONS")
  string(TOUPPER ANYFP4_WITH_${name} flag)
  set_property(SOURCE cuda/entry_points.cpp cuda/query.cpp harness/timing.cpp APPEND PROPERTY
    COMPILE_DEFINITIONS ${flag}=$<BOOL:${own_IMAGES}>)
  if(NOT own_IMAGES)
    return()
  endif()
  list(REMOVE_DUPLICATES own_IMAGES)
  add_library(anyfp4_${name} OBJECT ${own_SOURCES})
  target_include_directories(anyfp4_${name} PRIVATE .)
  target_include_directories(anyfp4_${name} SYSTEM PRIVATE ${ANYFP4_CUTLASS_INCLUDE})
  target_compile_definitions(anyfp4_${name} PRIVATE ${own_DEFINITIONS})
  anyfp4_build_for(anyfp4_${name} ${own_IMAGES})
  target_sources(${parent} PRIVATE $<TARGET_OBJECTS:anyfp4_${name}>)
endfunction()

set(twin ${ANYFP4_TWIN_IMAGE})
set(hopper "")
set(tcgen05 "")
set(stand_in "")
if(ANYFP4_WITH_SM90)
  set(hopper sm_90a)
endif()
if(ANYFP4_CUTLASS_INCLUDE)
  set(tcgen05 ${ANYFP4_SM100_IMAGES})
  set(stand_in ${twin})
endif()

foreach(input Mxfp8 Nvfp4 Mxfp4)
  add_kernels(anyfp4_core tcgen05_${input} SOURCES cuda/sm100/gemm.cu IMAGES ${tcgen05}
    DEFINITIONS ANYFP4_INPUT=k${input})
endforeach()
foreach(block 16 32)
  foreach(layout Tiled Blackwell)
    add_kernels(anyfp4_core sm80_${layout}_${block} SOURCES cuda/sm80/gemms.cu
      IMAGES ${ANYFP4_GPU_IMAGES} DEFINITIONS ANYFP4_LAYOUT=${layout}Layout ANYFP4_BLOCK=${block})
  endforeach()
  add_kernels(anyfp4_core sm90_${block} SOURCES cuda/sm90/gemms.cu cuda/sm90/experts/gemms.cu
    IMAGES ${hopper} DEFINITIONS ANYFP4_BLOCK=${block})
endforeach()
add_kernels(anyfp4_core sm89 SOURCES cuda/sm89/gemms.cu IMAGES ${ANYFP4_FP8_IMAGES} ${twin})
add_kernels(anyfp4_core sm120 SOURCES cuda/sm120/gemms.cu IMAGES ${ANYFP4_SM120_IMAGES} ${twin})
add_kernels(anyfp4_core groups SOURCES cuda/sm100/describe.cu cuda/sm100/finish.cu
  IMAGES ${tcgen05} ${stand_in})
add_kernels(anyfp4_core stand_in SOURCES cuda/sm100/stand_in.cu IMAGES ${stand_in})
add_kernels(anyfp4_core quantize SOURCES cuda/quantize.cu IMAGES ${ANYFP4_FP8_IMAGES} ${hopper})
add_kernels(anyfp4_core quantize_blocks SOURCES cuda/quantize_blocks.cu
  IMAGES ${tcgen05} ${ANYFP4_SM120_IMAGES} ${twin})
add_kernels(anyfp4_harness hopper_ceilings SOURCES harness/hopper_ceilings.cu IMAGES ${hopper})
set_property(SOURCE cuda/query.cpp APPEND PROPERTY
  COMPILE_DEFINITIONS ANYFP4_WITH_TWINS=$<BOOL:${twin}>)
