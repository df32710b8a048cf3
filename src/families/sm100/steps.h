// The GEMMs on tcgen05 (SM100, SM103 and SM110), and the kernels around them. Each of a layer's
// GEMMs is: [describe] -> quantize -> GEMM -> [finish].
#pragma once

#include "layer/steps.h"

namespace anyfp4::core::sm100 {

// A GEMM with a group for each tile of the schedule. It applies scales and bias, and
// leaves BF16 sums in the order of the weights' rows. Its x is in the order of its output.
struct GroupedStep {
  GemmStep gemm;
  const uint8_t* x_block_scales = nullptr;
  void* sums = nullptr;  // 16-byte aligned, as is each row
  int64_t sums_stride = 0;
  uint8_t* scratch = nullptr;   // of grouped_scratch_bytes()
  int* scale_rows = nullptr;    // for an MoE's QuantizeStep
  float* row_scales = nullptr;  // [groups, rows], for weights that have only an expert's scale
};

constexpr int kGroupBytes = 256;
constexpr int kTensorMapBytesPerSm = 16 << 10;

// With room to align the descriptors and the tensor maps.
constexpr int64_t grouped_scratch_bytes(int64_t groups, int sm_count) {
  return (groups + 2) * kGroupBytes + int64_t{sm_count} * kTensorMapBytesPerSm;
}

// Writes the descriptors, since only the device knows the groups' sizes. One block to a group.
constexpr int kDescribeThreads = 128;
const void* describe_entry(InputFormat format);

// Turns the sums into the GEMM's output, where they aren't that already. One block to a row.
constexpr int kFinishThreads = 256;
const void* finish_entry(Dtype dtype);

struct Gpu {
  int sm_count = 0;
  int64_t reused_bytes = 0;  // of an operand, that L2 can be trusted to keep
};

struct Tcgen05 {
  const void* entry = nullptr;
  int shared_bytes = 0;
  // Returns why it failed, or null.
  const char* (*launch)(const GroupedStep& step, const Gpu& gpu, void* stream) = nullptr;
};

template <InputFormat kInput>
Tcgen05 grouped_gemm();

// For a linear layer in NVFP4. It reads no descriptors.
constexpr int kPairTile = 256;
Tcgen05 dense_gemm();

// It stands in for either GEMM on an H100, with groups along y and z.
constexpr int kStandInBlocks = 4096;
constexpr int kStandInThreads = 256;
const void* stand_in_entry(InputFormat format);

}  // namespace anyfp4::core::sm100
