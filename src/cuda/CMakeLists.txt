# The GPU backend, and the passes that families share.
target_sources(anyfp4_core PRIVATE
  backend.cpp jobs/launch.cpp query.cpp staging.cpp stream.cpp tensor_map.cpp)
target_link_libraries(anyfp4_core PUBLIC CUDA::cudart_static)
set_property(SOURCE query.cpp TARGET_DIRECTORY anyfp4_core APPEND PROPERTY
  COMPILE_DEFINITIONS ANYFP4_WITH_TWINS=$<BOOL:${ANYFP4_TWIN_IMAGE}>)

add_kernels(passes SOURCES logits.cu pack.cu route.cu rows.cu sort.cu IMAGES ${ANYFP4_BUILT_IMAGES})
add_kernels(quantize SOURCES quantize.cu USED_BY stream.cpp
  IMAGES ${ANYFP4_FP8_IMAGES} ${ANYFP4_HOPPER_IMAGE})
add_kernels(quantize_blocks SOURCES quantize_blocks.cu USED_BY stream.cpp
  IMAGES ${ANYFP4_SM100_IMAGES} ${ANYFP4_SM120_IMAGES} ${ANYFP4_TWIN_IMAGE})
