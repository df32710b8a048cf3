// The grouped GEMM on tcgen05 (SM100, SM103 and SM110), and the kernels around it.
#pragma once

#include "layer/steps.h"

namespace anyfp4::core {

// Takes a DescribeStep. One block to a group.
constexpr int kDescribeThreads = 128;
const void* describe_entry(InputFormat format);

// Takes a FinishStep. One block to a row.
constexpr int kFinishThreads = 256;
const void* finish_entry(Dtype dtype);

template <InputFormat kInput>
struct Tcgen05 {
  static const void* entry();
  static int shared_bytes();
  // Returns why it failed, or null.
  static const char* launch(const GroupedStep& step, int sm_count, void* stream);
};

// Takes a GroupedStep, with groups along y and z. It stands in for Tcgen05 on an H100.
constexpr int kStandInBlocks = 4096;
constexpr int kStandInThreads = 256;
const void* stand_in_entry(InputFormat format);

}  // namespace anyfp4::core
