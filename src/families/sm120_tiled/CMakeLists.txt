# The twin needs sm_90a, to move registers between warps.
set(images ${ANYFP4_SM120_IMAGES})
if(ANYFP4_TWIN_IMAGE)
  list(APPEND images ${ANYFP4_HOPPER_IMAGE})
endif()
launcher_needs(${images})
add_kernels(sm120_tiled SOURCES gemms.cu IMAGES ${images})
