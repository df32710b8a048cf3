include(${PROJECT_SOURCE_DIR}/cmake/Families.cmake)

# The library's insides, which the command line and the tests use directly.
add_library(anyfp4_core STATIC
  checkpoint/activations.cpp
  checkpoint/auto_round.cpp
  checkpoint/checkpoint.cpp
  checkpoint/compressed_tensors.cpp
  checkpoint/config.cpp
  checkpoint/deepseek_v4.cpp
  checkpoint/dialects.cpp
  checkpoint/files.cpp
  checkpoint/float_weights.cpp
  checkpoint/gpt_oss.cpp
  checkpoint/integrity.cpp
  checkpoint/json_stream.cpp
  checkpoint/minimax.cpp
  checkpoint/modelopt.cpp
  checkpoint/names.cpp
  checkpoint/quark.cpp
  checkpoint/safetensors.cpp
  checkpoint/scanner.cpp
  cpu/backend.cpp
  cuda/jobs/untimed_family.cpp
  format/weight.cpp
  layer/admission.cpp
  layer/backend.cpp
  layer/in_place.cpp
  layer/launcher.cpp
  layer/layer.cpp
  layer/logits.cpp
  layer/router.cpp
  layer/sequence.cpp
  layer/storage.cpp
  model/architectures.cpp
  model/footprint.cpp
  model/plan.cpp
  plan/cost.cpp
  plan/device.cpp
  plan/explain.cpp
  plan/plan.cpp
  plan/planner.cpp
  plan/profile.cpp
  plan/refusals.cpp
  plan/registry.cpp
  plan/support.cpp
  plan/tuning.cpp
  plan/workspace.cpp
  ${CMAKE_CURRENT_BINARY_DIR}/all_families.cpp
  ${CMAKE_CURRENT_BINARY_DIR}/build_id.cpp)
target_include_directories(anyfp4_core PUBLIC . ${PROJECT_SOURCE_DIR}/include)
list(JOIN ANYFP4_BUILT_IMAGES "+" built_images)
list(JOIN ANYFP4_ALL_IMAGES "+" all_images)
target_compile_definitions(anyfp4_core PUBLIC
  ANYFP4_WITH_CUDA=${ANYFP4_WITH_CUDA}
  ANYFP4_WITH_CUTLASS=$<IF:$<BOOL:${ANYFP4_CUTLASS_INCLUDE}>,true,false>
  ANYFP4_BUILT_IMAGES="${built_images}"
  ANYFP4_ALL_IMAGES="${all_images}"
  ANYFP4_VERSION="${PROJECT_VERSION}")
target_link_libraries(anyfp4_core PUBLIC anyfp4_libraries OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
include(GNUInstallDirs)
file(RELATIVE_PATH bin_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_BINDIR})
set_source_files_properties(layer/admission.cpp PROPERTIES
  COMPILE_DEFINITIONS ANYFP4_BIN_FROM_LIB="${bin_from_lib}")

if(ANYFP4_WITH_CUDA)
  add_subdirectory(cuda)
endif()
add_subdirectory(families)
write_family_list(all_families.cpp)

file(GLOB_RECURSE all_sources CONFIGURE_DEPENDS *.cpp *.cu *.cuh *.h)
add_custom_command(OUTPUT build_id.cpp DEPENDS ${all_sources} VERBATIM
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=build_id.cpp -DSOURCE_DIR=${CMAKE_CURRENT_SOURCE_DIR}
    -DVERSION=${PROJECT_VERSION}
    "-DSETTINGS=${built_images} ${CMAKE_CUDA_COMPILER_VERSION} $<BOOL:${ANYFP4_CUTLASS_INCLUDE}>"
    -P ${PROJECT_SOURCE_DIR}/cmake/BuildId.cmake)

# What users link. The version script also hides the static CUDA runtime and C++ templates.
add_library(anyfp4 SHARED api/api.cpp api/structs.cpp)
add_library(anyfp4::anyfp4 ALIAS anyfp4)
target_include_directories(anyfp4 PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(anyfp4 PRIVATE anyfp4_core)
target_link_options(anyfp4 PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)

add_library(anyfp4_quantizer STATIC
  quantize/configs.cpp
  quantize/encode.cpp
  quantize/filter.cpp
  quantize/output_folder.cpp
  quantize/quantize.cpp
  quantize/roles.cpp
  quantize/selection.cpp
  quantize/shard_writer.cpp)
target_link_libraries(anyfp4_quantizer PUBLIC anyfp4_core)
# A fused multiply-add would let the search choose otherwise on Arm than on x86.
target_compile_options(anyfp4_quantizer PRIVATE -ffp-contract=off)

# Random layers, the reference, timing and tuning.
add_library(anyfp4_harness STATIC
  format/reference.cpp
  format/reference_quantized.cpp
  harness/benchmark.cpp
  harness/exported.cpp
  harness/isolation.cpp
  harness/synthetic.cpp
  harness/timing.cpp
  harness/trial.cpp
  harness/tuner.cpp
  harness/workbench.cpp)
target_link_libraries(anyfp4_harness PUBLIC anyfp4_core)

add_kernels(ceilings PARENT anyfp4_harness SOURCES harness/ceilings.cu
  IMAGES ${ANYFP4_BUILT_IMAGES})
add_kernels(hopper_ceilings PARENT anyfp4_harness SOURCES harness/hopper_ceilings.cu
  USED_BY harness/timing.cpp IMAGES ${ANYFP4_HOPPER_IMAGE})
