# The library's insides, which the command line and the tests use directly.
add_library(anyfp4_core STATIC
  checkpoint/architectures.cpp
  checkpoint/checkpoint.cpp
  checkpoint/compressed_tensors.cpp
  checkpoint/config.cpp
  checkpoint/deepseek_v4.cpp
  checkpoint/dialects.cpp
  checkpoint/files.cpp
  checkpoint/gpt_oss.cpp
  checkpoint/modelopt.cpp
  checkpoint/safetensors.cpp
  checkpoint/scanner.cpp
  cpu/backend.cpp
  cpu/panel.cpp
  format/weight.cpp
  layer/backend.cpp
  layer/layer.cpp
  layer/projection.cpp
  layer/router.cpp
  layer/workspace.cpp
  plan/cost.cpp
  plan/cost_experts.cpp
  plan/cost_wgmma.cpp
  plan/device.cpp
  plan/explain.cpp
  plan/model.cpp
  plan/per_slot.cpp
  plan/planner.cpp)
target_include_directories(anyfp4_core PUBLIC . ${PROJECT_SOURCE_DIR}/include)
list(JOIN ANYFP4_BUILT_IMAGES "+" built_images)
list(JOIN ANYFP4_ALL_IMAGES "+" all_images)
target_compile_definitions(anyfp4_core PUBLIC
  ANYFP4_WITH_CUDA=${ANYFP4_WITH_CUDA}
  ANYFP4_BUILT_IMAGES="${built_images}"
  ANYFP4_ALL_IMAGES="${all_images}"
  ANYFP4_VERSION="${PROJECT_VERSION}")
target_link_libraries(anyfp4_core PUBLIC
  fmt::fmt-header-only hwy::hwy nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)
# The kernel keeps vectors of at least 16 bytes in arrays, so it can use neither Highway's one-lane
# fallback nor the instruction sets whose vectors have no size.
set_source_files_properties(cpu/panel.cpp PROPERTIES COMPILE_DEFINITIONS
  "HWY_BROKEN_EMU128=0;HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")

# What users link. The version script also hides the static CUDA runtime and C++ templates.
add_library(anyfp4 SHARED api.cpp)
add_library(anyfp4::anyfp4 ALIAS anyfp4)
target_include_directories(anyfp4 PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(anyfp4 PRIVATE anyfp4_core)
target_link_options(anyfp4 PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# Random layers, the reference and timing.
add_library(anyfp4_harness STATIC
  format/reference.cpp
  format/reference_fp8.cpp
  harness/benchmark.cpp
  harness/synthetic.cpp
  harness/timing.cpp
  harness/trial.cpp)
target_link_libraries(anyfp4_harness PUBLIC anyfp4_core)

if(NOT ANYFP4_WITH_CUDA)
  return()
endif()

target_sources(anyfp4_core PRIVATE
  cuda/backend.cpp cuda/pack.cu cuda/quantize.cu cuda/route.cu cuda/rows.cu
  cuda/sm80/launch.cpp cuda/sm90/experts/launch.cpp cuda/sm90/launch.cpp cuda/sm90/tensor_map.cpp
  cuda/sort.cu)
set_source_files_properties(cuda/backend.cpp harness/timing.cpp PROPERTIES
  COMPILE_DEFINITIONS ANYFP4_WITH_SM90=${ANYFP4_WITH_SM90})
target_link_libraries(anyfp4_core PUBLIC CUDA::cudart_static)
target_sources(anyfp4_harness PRIVATE harness/ceilings.cu)
anyfp4_build_for(anyfp4_core ${ANYFP4_GPU_IMAGES})
anyfp4_build_for(anyfp4_harness ${ANYFP4_GPU_IMAGES})
if(ANYFP4_WITH_SM90)
  add_library(anyfp4_hopper_ceilings OBJECT harness/hopper_ceilings.cu)
  target_include_directories(anyfp4_hopper_ceilings PRIVATE .)
  anyfp4_build_for(anyfp4_hopper_ceilings sm_90a)
  target_sources(anyfp4_harness PRIVATE $<TARGET_OBJECTS:anyfp4_hopper_ceilings>)
endif()

function(add_gemms folder layout block)
  string(MAKE_C_IDENTIFIER anyfp4_${folder}_${layout}_${block} gemms)
  add_library(${gemms} OBJECT cuda/${folder}/gemms.cu)
  target_include_directories(${gemms} PRIVATE .)
  target_compile_definitions(${gemms} PRIVATE ANYFP4_LAYOUT=${layout}Layout ANYFP4_BLOCK=${block})
  anyfp4_build_for(${gemms} ${ARGN})
  target_sources(anyfp4_core PRIVATE $<TARGET_OBJECTS:${gemms}>)
endfunction()

foreach(block 16 32)
  add_gemms(sm80 Tiled ${block} ${ANYFP4_GPU_IMAGES})
  add_gemms(sm80 Blackwell ${block} ${ANYFP4_GPU_IMAGES})
  if(ANYFP4_WITH_SM90)
    add_gemms(sm90 Tiled ${block} sm_90a)
    add_gemms(sm90/experts Tiled ${block} sm_90a)
  endif()
endforeach()
