target_sources(anyfp4_core PRIVATE cost.cpp)
launcher_needs(${ANYFP4_BUILT_IMAGES})
foreach(block 16 32)
  foreach(layout Tiled Blackwell)
    add_kernels(portable_${layout}_${block} SOURCES gemms.cu
      IMAGES ${ANYFP4_BUILT_IMAGES} SHARED_PTX
      DEFINITIONS ANYFP4_LAYOUT=${layout}Layout ANYFP4_BLOCK=${block})
  endforeach()
endforeach()
add_kernels(portable_fp8 SOURCES fp8_gemms.cu USED_BY launcher.cpp
  IMAGES ${ANYFP4_FP8_IMAGES} ${ANYFP4_TWIN_IMAGE})
