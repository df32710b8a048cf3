// The parameters of Hopper's MoE kernels, and their entry points.
#pragma once

#include <cuda.h>

#include "families/hopper_experts/job_order.h"
#include "families/hopper_experts/kernels.h"
#include "layer/steps.h"

namespace anyfp4::core::hopper_experts {

// An expert's rows are shared out evenly: the first `wide_blocks` have one warpgroup more.
struct ExpertsGemm {
  constexpr int first_warpgroup(uint32_t row_block) const {
    return static_cast<int>(row_block * warpgroups + std::min(row_block, wide_blocks));
  }

  std::array<CUtensorMap, 2> weights;  // a box is a stage, of a narrow or of a wide block
  GemmStep step;
  uint32_t wide_blocks = 0;
  int warpgroups = 0;
  int steps = 0;               // along K
  Dtype dtype = Dtype::kBf16;  // of the up GEMM's output
};

// Between the GEMMs in FP8, each row of the intermediate is rounded into its own first half.
struct Quantizing {
  uint8_t* rows = nullptr;
  uint32_t row_bytes = 0;
  int stage_rows = 0;
  float* scales = nullptr;
  float static_scale = 0;
  float static_inverse = 0;
};

struct Params {
  std::array<ExpertsGemm, 2> gemms;
  Quantizing quantizing;
  JobOrder order;
  uint32_t* tickets = nullptr;
  uint64_t cache_policy = 0;   // for the weights
  uint32_t head_bytes = 0;     // of each strip of a block's first job, to prefetch
  bool finds_experts = false;  // for that; otherwise it takes each expert to have a tile
  bool discards = false;       // a tile's intermediate, once it has been read
};

template <int kBlock>
const void* entry(size_t row, Dtype dtype);

}  // namespace anyfp4::core::hopper_experts
