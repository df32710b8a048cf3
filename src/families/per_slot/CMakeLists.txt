launcher_needs(${ANYFP4_BUILT_IMAGES})
add_kernels(per_slot SOURCES gemms.cu IMAGES ${ANYFP4_BUILT_IMAGES} SHARED_PTX)
