#include <cstdint>

#include "faults.h"

namespace anyfp4::core {
namespace {

__global__ void go_wrong(Fault fault, uint16_t* out) {
  if (fault == Fault::kTrap) __trap();
  if (fault == Fault::kWrongAnswer) *out = 0x5555;
  // It ends within minutes, so that a tuner that fails to kill it doesn't cost a GPU.
  for (int i = 0; fault == Fault::kHang && i < 100000; ++i) __nanosleep(1000000);
}

}  // namespace

int launch_fault(Fault fault, void* out, void* stream) {
  const size_t shared_bytes = fault == Fault::kTooMuchSharedMemory ? 1 << 20 : 0;
  go_wrong<<<1, 1, shared_bytes, static_cast<cudaStream_t>(stream)>>>(fault,
                                                                      static_cast<uint16_t*>(out));
  return cudaGetLastError();
}

}  // namespace anyfp4::core
