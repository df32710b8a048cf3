// The little of the CUDA runtime that needs wrapping.
#pragma once

#include <cuda_runtime_api.h>

#include "base/error.h"
#include "base/math.h"

namespace anyfp4::core {

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so it must not stay pending.
  fail(status == cudaErrorMemoryAllocation ? ANYFP4_OUT_OF_MEMORY : ANYFP4_DEVICE_ERROR,
       "CUDA failed while {}: {}", action, cudaGetErrorString(status));
}

// A grid of x by at least `rest` blocks; y alone ends at 65535.
inline dim3 grid_of(int64_t x, int64_t rest) {
  const int64_t z = ceil_div(rest, 65535);
  return {static_cast<unsigned>(x), static_cast<unsigned>(ceil_div(rest, z)),
          static_cast<unsigned>(z)};
}

// Makes a GPU current for a scope.
class DeviceScope {
 public:
  explicit DeviceScope(int index) : index_(index) {
    check_cuda(cudaGetDevice(&previous_), "finding the current GPU");
    if (previous_ != index_) check_cuda(cudaSetDevice(index_), "selecting a GPU");
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (previous_ != index_) cudaSetDevice(previous_);
  }

  // The driver, unlike the runtime, doesn't give a new thread its context unasked.
  void bind_context() const { check_cuda(cudaSetDevice(index_), "selecting a GPU"); }

 private:
  int index_;
  int previous_ = 0;
};

}  // namespace anyfp4::core
