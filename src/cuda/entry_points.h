// Finds a kernel's code among what this build has. The planner never asks for what it lacks.
#pragma once

#include <vector>

#include "layer/steps.h"
#include "plan/device.h"

namespace anyfp4::core {

// Not for tcgen05. `with_sum` is for Stage::kExpertsDownAndSum.
const void* entry_for(const Kernel& kernel, const Packed& weights, Dtype dtype,
                      bool with_sum = false);

const void* quantize_entry_for(InputFormat format, int weight_block, Dtype dtype);

struct GroupedKernels {
  const void* describe = nullptr;
  const void* finish = nullptr;
  const void* gemm = nullptr;  // on a twin, the stand-in
  int shared_bytes = 0;
  const char* (*launch)(const GroupedStep&, int sm_count, void* stream) = nullptr;
};

GroupedKernels grouped_kernels(InputFormat format, Dtype dtype, const Device& device);

// All that a kernel's GEMMs may launch, each with the most shared memory that it is given.
std::vector<std::pair<const void*, int>> gemm_entries_for(const Kernel& kernel,
                                                          const Packed& weights, Dtype dtype,
                                                          const Device& device);

}  // namespace anyfp4::core
