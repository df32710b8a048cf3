add_executable(anyfp4_cli bench.cpp cells.cpp check.cpp main.cpp output.cpp plan.cpp
  quantize.cpp support.cpp tune.cpp)
target_link_libraries(anyfp4_cli PRIVATE anyfp4_harness anyfp4_quantizer)
set_target_properties(anyfp4_cli PROPERTIES
  OUTPUT_NAME anyfp4 RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
