add_executable(anyfp4_tests
  activations_test.cpp
  api_test.cpp
  c_api_caller.c
  device_test.cpp
  formats_test.cpp
  fp8_test.cpp
  full_size_test.cpp
  hopper_test.cpp
  memory_test.cpp
  planner_test.cpp
  routing_test.cpp
  scales_test.cpp
  schedule_test.cpp
  shapes_test.cpp
  streams_test.cpp)
target_link_libraries(anyfp4_tests PRIVATE anyfp4 anyfp4_harness GTest::gmock_main)
set_target_properties(anyfp4_tests PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
if(ANYFP4_WITH_CUDA)
  target_sources(anyfp4_tests PRIVATE neighbours.cu)
  anyfp4_build_for(anyfp4_tests ${ANYFP4_GPU_IMAGES})
endif()
add_test(NAME anyfp4_tests COMMAND anyfp4_tests)
