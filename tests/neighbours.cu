#include "neighbours.h"

namespace anyfp4::core {
namespace {

__global__ void slow_fill(uint16_t* x, int count, uint16_t bits) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  __nanosleep(20000);
  for (int i = threadIdx.x; i < count; i += blockDim.x) x[i] = bits;
}

__global__ void hog(const volatile int* hold) {
  while (*hold != 0) __nanosleep(100000);
}

}  // namespace

void launch_slow_fill(void* x, int count, uint16_t bits, void* stream) {
  slow_fill<<<1, 256, 0, static_cast<cudaStream_t>(stream)>>>(static_cast<uint16_t*>(x), count,
                                                              bits);
}

void launch_hog(const int* hold, int sm_count, int shared_bytes, void* stream) {
  cudaFuncSetAttribute(hog, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  hog<<<sm_count / 2, 32, shared_bytes, static_cast<cudaStream_t>(stream)>>>(hold);
}

}  // namespace anyfp4::core
