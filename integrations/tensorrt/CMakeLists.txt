# What the plugins do needs no TensorRT, so the tests always have it.
add_library(anyfp4_operations STATIC EXCLUDE_FROM_ALL linear.cpp moe.cpp operation.cpp)
target_include_directories(anyfp4_operations PUBLIC . PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(anyfp4_operations PUBLIC anyfp4 anyfp4_libraries)

# A project that includes ours may have a variable of this name for its own use.
if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()
set(TENSORRT_INCLUDE_DIR "" CACHE PATH "TensorRT's headers, to build the TensorRT plugins")
if(NOT TENSORRT_INCLUDE_DIR)
  return()
endif()
if(NOT EXISTS ${TENSORRT_INCLUDE_DIR}/NvInferRuntime.h OR NOT ANYFP4_WITH_CUDA)
  message(FATAL_ERROR "anyfp4: the TensorRT plugins need nvcc, and NvInferRuntime.h in "
    "TENSORRT_INCLUDE_DIR (${TENSORRT_INCLUDE_DIR})")
endif()
add_library(tensorrt_headers INTERFACE)
target_include_directories(tensorrt_headers SYSTEM INTERFACE
  ${TENSORRT_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})

add_library(anyfp4_tensorrt SHARED plugin/creator.cpp plugin/library.cpp)
target_include_directories(anyfp4_tensorrt PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(anyfp4_tensorrt PRIVATE anyfp4_operations tensorrt_headers ${CMAKE_DL_LIBS})
target_link_options(anyfp4_tensorrt PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/plugin/exports.map)
set_target_properties(anyfp4_tensorrt PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} BUILD_RPATH_USE_ORIGIN ON INSTALL_RPATH "$ORIGIN")
if(SKBUILD)
  install(TARGETS anyfp4_tensorrt LIBRARY DESTINATION anyfp4)
else()
  install(TARGETS anyfp4_tensorrt)
endif()
