set(images ${ANYFP4_SM100_IMAGES} ${ANYFP4_PERSISTENT_TWIN_IMAGE})
launcher_needs(${images})
add_kernels(sm100_tmem SOURCES gemms.cu IMAGES ${images})
