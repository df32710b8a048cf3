launcher_needs(${ANYFP4_HOPPER_IMAGE})
foreach(block 16 32)
  add_kernels(hopper_linear_${block} SOURCES gemms.cu IMAGES ${ANYFP4_HOPPER_IMAGE}
    DEFINITIONS ANYFP4_BLOCK=${block})
endforeach()
