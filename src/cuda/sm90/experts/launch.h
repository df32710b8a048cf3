// The entry points of Hopper's MoE kernels, and their parameters.
#pragma once

#include <cuda.h>

#include <span>

#include "cuda/images.h"
#include "cuda/sm90/experts/job_order.h"

namespace anyfp4::core {

// An expert's rows are shared out evenly: the first `wide_blocks` have one warpgroup more.
struct ExpertsGemm {
  constexpr int first_warpgroup(uint32_t row_block) const {
    return static_cast<int>(row_block * warpgroups + std::min(row_block, wide_blocks));
  }

  std::array<CUtensorMap, 2> weights;  // a box is a stage, of a narrow or of a wide block
  GemmStep step;
  uint32_t wide_blocks = 0;
  int warpgroups = 0;
  int steps = 0;  // along K
};

struct ExpertsParams {
  std::array<ExpertsGemm, 2> gemms;
  JobOrder order;
  uint32_t* tickets = nullptr;
  uint64_t cache_policy = 0;  // for the weights
};

ExpertsParams experts_params(const Launch& launch, std::span<const GemmStep> steps, int group,
                             int sm_count);

// Only in builds for SM90.
template <int kBlock>
const GemmEntries& experts_entries(Dtype dtype);

}  // namespace anyfp4::core
