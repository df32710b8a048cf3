# Cross-compiles for the hosts of DGX Spark and Jetson, with Debian's tools; see `make test-aarch64`.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CUDA_HOST_COMPILER aarch64-linux-gnu-g++)
find_program(CMAKE_CUDA_COMPILER nvcc REQUIRED)

# The host toolkit's headers serve any target. ANYFP4_CUDA_LIBRARIES is the folder with the
# target's libcudart_static.a and libcudadevrt.a.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ANYFP4_CUDA_LIBRARIES)
set(CMAKE_CUDA_FLAGS_INIT "-target-dir x86_64-linux -L${ANYFP4_CUDA_LIBRARIES}")
set(CUDA_CUDART ${ANYFP4_CUDA_LIBRARIES}/libcudart.so.13 CACHE FILEPATH "")
set(CUDA_cudart_static_LIBRARY ${ANYFP4_CUDA_LIBRARIES}/libcudart_static.a CACHE FILEPATH "")
