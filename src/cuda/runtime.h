// The little of the CUDA runtime that needs wrapping.
#pragma once

#include <cuda_runtime_api.h>

#include "base/error.h"

namespace anyfp4::core {

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so it must not stay pending.
  fail(status == cudaErrorMemoryAllocation ? ANYFP4_OUT_OF_MEMORY : ANYFP4_DEVICE_ERROR,
       "CUDA failed while {}: {}", action, cudaGetErrorString(status));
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

 private:
  int index_;
  int previous_ = 0;
};

}  // namespace anyfp4::core
