set(images ${ANYFP4_SM120_IMAGES} ${ANYFP4_PERSISTENT_TWIN_IMAGE})
launcher_needs(${images})
add_kernels(sm120_tiled SOURCES gemms.cu IMAGES ${images})
