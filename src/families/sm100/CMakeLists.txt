set(native "")
set(twin "")
if(ANYFP4_CUTLASS_INCLUDE)
  set(native ${ANYFP4_SM100_IMAGES})
  set(twin ${ANYFP4_TWIN_IMAGE})
endif()

launcher_needs(${native} ${twin})
foreach(input Mxfp8 Nvfp4 Mxfp4)
  add_kernels(tcgen05_${input} SOURCES gemm.cu USED_BY launcher.cpp IMAGES ${native}
    DEFINITIONS ANYFP4_INPUT=k${input})
endforeach()
add_kernels(groups SOURCES describe.cu finish.cu IMAGES ${native} ${twin})
add_kernels(stand_in SOURCES stand_in.cu USED_BY launcher.cpp IMAGES ${twin})
