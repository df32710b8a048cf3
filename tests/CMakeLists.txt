add_library(anyfp4_edge_llm STATIC edge_llm.cpp)
target_include_directories(anyfp4_edge_llm PUBLIC .)
target_link_libraries(anyfp4_edge_llm PUBLIC anyfp4_harness anyfp4_operations GTest::gtest)
if(TARGET anyfp4_tensorrt)
  add_subdirectory(tensorrt)
endif()

add_executable(anyfp4_tests
  activations_test.cpp
  admission_test.cpp
  api_test.cpp
  atomic_sum_test.cpp
  block_scaled_test.cpp
  c_api_caller.c
  device_test.cpp
  formats_test.cpp
  fp8_test.cpp
  full_size_test.cpp
  fusion_test.cpp
  hopper_test.cpp
  in_place_test.cpp
  invariance_test.cpp
  memory_test.cpp
  misuse_test.cpp
  operation_test.cpp
  pages_test.cpp
  planner_test.cpp
  profile_test.cpp
  random_test.cpp
  records_test.cpp
  routing_test.cpp
  scales_test.cpp
  schedule_test.cpp
  shapes_test.cpp
  storage_test.cpp
  streams_test.cpp
  tune_test.cpp)
target_link_libraries(anyfp4_tests PRIVATE anyfp4 anyfp4_edge_llm GTest::gmock_main)
target_compile_definitions(anyfp4_tests PRIVATE FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
# Their long loops are in the libraries, so optimizing more would only slow the build.
target_compile_options(anyfp4_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
set_target_properties(anyfp4_tests PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
if(ANYFP4_WITH_CUDA)
  target_sources(anyfp4_tests PRIVATE faults.cu neighbours.cu)
  anyfp4_build_for(anyfp4_tests ${ANYFP4_GPU_IMAGES})
endif()
if(ANYFP4_CUTLASS_INCLUDE)
  # Host code alone, so one image will do.
  add_library(anyfp4_cute_layouts OBJECT cute_layouts.cu)
  target_include_directories(anyfp4_cute_layouts PRIVATE ../src)
  target_include_directories(anyfp4_cute_layouts SYSTEM PRIVATE ${ANYFP4_CUTLASS_INCLUDE})
  anyfp4_build_for(anyfp4_cute_layouts sm_90)
  target_sources(anyfp4_tests PRIVATE
    tensor_core_test.cpp twin_test.cpp $<TARGET_OBJECTS:anyfp4_cute_layouts>)
endif()
add_test(NAME anyfp4_tests COMMAND anyfp4_tests)
