// What the warps of a block share.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/stages/ring.cuh"
#include "cuda/stages/with_constant.cuh"
#include "families/hopper_experts/params.h"

namespace anyfp4::core::hopper_experts {

constexpr int kLoaderThreads = 96;

// Only through a shuffle does ptxas keep what follows from a value in uniform registers.
__device__ inline int uniform(int value) { return __shfl_sync(~0U, value, 0); }

// One tile of tokens times one block of rows, of either GEMM, or some of its tokens to quantize.
template <int kIndex>
struct Job {
  static constexpr int kRows = kKernels[kIndex].row_warps * kStripRows;

  __device__ bool quantizes() const {
    return kKernels[kIndex].is_fp8() && uniform(phase) == kQuantizing;
  }
  __device__ const ExpertsGemm& gemm(const Params& params) const {
    return params.gemms[uniform(phase) / kDownGemm];
  }

  int phase;
  int tile;
  int expert;
  int first;
  int tokens;  // 0 when the work has run out
  int first_row;
  int first_strip;  // among those of all experts
  int warpgroups;   // that have rows
  int steps;        // along K
  alignas(16) float row_scales[kRows];
  float bias[kRows];
  float factors[kKernels[kIndex].tokens];  // of each token's sums
  uint32_t x_rows[kKernels[kIndex].tokens];
};

template <int kBlock, int kIndex>
struct Shared {
  static constexpr Kernel kKernel = kKernels[kIndex];
  static constexpr int kWarpgroups = kKernel.row_warps / 4;
  static constexpr int kSteps = stage_steps(kKernel);
  static constexpr int kStripBytes =  // in a stage
      kSteps * step_columns(kKernel) / 64 * TiledLayout::tile_bytes(kBlock);
  static constexpr int kSliceLines = kKernel.tokens % 32 == 0 ? 32 : 16;
  // With K as short as 512, the stages of three jobs can be in the ring at once.
  static constexpr int kJobs = 4;

  using Inputs = uint8_t[kSteps][kKernel.tokens][kInputRowBytes];
  using Weights = uint8_t[kKernel.row_warps][kStripBytes];

  struct Rest {
    uint8_t outputs[kWarpgroups][2][kSliceLines][2 * kWarpgroupRows];
    Job<kIndex> jobs[kJobs];
    uint2 table[kKernel.is_fp8() ? 256 : 1];  // of FP8 weights
    uint4 zeros;
    uint32_t busy_experts[32];  // a bit for each
    uint64_t job_barriers[kJobs][2];
  };

  // The ring takes all that is left.
  static constexpr int kStages =
      (kLargeSharedBytes - sizeof(Rest)) / (sizeof(Inputs) + sizeof(Weights) + Ring<1>::kBytes);

  __device__ auto stage_ring() const { return Ring<kStages>(ptx::shared_address(stage_barriers)); }
  __device__ auto job_ring() const { return Ring<kJobs>(ptx::shared_address(rest.job_barriers)); }

  __device__ uint32_t rows_to_quantize(uint32_t stage) const {
    constexpr int kBytes = stage_bytes_to_quantize(kKernel);
    static_assert(!kKernel.is_fp8() || kBytes <= std::max(sizeof(Inputs), sizeof(Weights)));
    return ptx::shared_address(kBytes <= sizeof(Inputs) ? &inputs[stage][0][0][0]
                                                        : weights[stage][0]);
  }

  // A loading warp tells the scheduler that it is near the end of its job.
  __device__ static void ask_for_job() { ptx::arrive_at(kWarpgroups + 1, 64); }
  __device__ static void wait_to_be_asked() { ptx::sync_at(kWarpgroups + 1, 64); }

  Inputs inputs[kStages];  // swizzled, so at a multiple of 1024 bytes
  Weights weights[kStages];
  Rest rest;
  uint64_t stage_barriers[kStages][2];
};

}  // namespace anyfp4::core::hopper_experts
