// What the warps of a block share. A `Config` has the family's kDesign, the kBlock of its weights,
// the Scratch that its consumers need, and sums_factor(), which undoes what they do to the weights.
#pragma once

#include "cuda/jobs/params.h"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/stages/ring.cuh"
#include "cuda/stages/with_constant.cuh"

namespace anyfp4::core::jobs {

constexpr int kLoaderThreads = 96;
constexpr int kFirstFreeBarrier = 8;  // A family may use the numbered barriers from this one on.

// Only through a shuffle does ptxas keep what follows from a value in uniform registers.
__device__ inline int uniform(int value) { return __shfl_sync(~0U, value, 0); }

// One tile of tokens times one block of rows, of either GEMM, or some of its tokens to quantize.
template <typename Config>
struct Job {
  static constexpr Kernel kKernel = Config::kDesign.kernel;
  static constexpr int kRows = Config::kDesign.strips() * kStripRows;

  __device__ bool quantizes() const {
    return Config::kDesign.scales_rows() && uniform(phase) == kQuantizing;
  }
  __device__ const JobGemm& gemm(const Params& params) const {
    return params.gemms[uniform(phase) / kDownGemm];
  }

  int phase;
  int tile;
  int expert;
  int first;
  int tokens;  // 0 when the work has run out
  int first_row;
  int first_strip;  // among those of all experts
  int slabs;        // that have rows
  int steps;        // along K
  int readers;      // tiles that have its weights
  int first_step;   // these two only where the kernel serves linear layers
  int k_part;
  alignas(16) float row_scales[kRows];
  float bias[kRows];
  float factors[kKernel.tokens];  // of each token's sums
  // The row of x that an up job gathers, or of the output that an atomic sum adds to.
  uint32_t token_at[kKernel.tokens];
};

template <typename Config>
struct Shared {
  static constexpr Design kDesign = Config::kDesign;
  static constexpr Kernel kKernel = kDesign.kernel;
  static constexpr int kWarpgroups = kKernel.row_warps / 4;
  static constexpr int kSteps = kDesign.stage_steps;
  static constexpr int kStripBytes = kSteps * kDesign.strip_bytes(Config::kBlock);  // in a stage
  static constexpr int kJobs = kDesign.open_jobs;

  using Inputs = uint8_t[kSteps][kKernel.tokens][kDesign.step_bytes()];
  using Weights = uint8_t[kDesign.strips()][kStripBytes];

  struct Rest {
    std::array<uint8_t[2 * kSlabRows], kWarpgroups * 2 * kDesign.slice_lines> outputs;
    Job<Config> jobs[kJobs];
    typename Config::Scratch scratch;
    uint4 zeros;
    uint32_t busy_experts[32];  // a bit for each
    uint64_t job_barriers[kJobs][2];
  };

  // The ring takes all that is left.
  static constexpr int kStages =
      (kDesign.shared_bytes - sizeof(Rest)) / (sizeof(Inputs) + sizeof(Weights) + Ring<1>::kBytes);
  static_assert(kStages >= 3);

  __device__ auto stage_ring() const { return Ring<kStages>(ptx::shared_address(stage_barriers)); }
  __device__ auto job_ring() const { return Ring<kJobs>(ptx::shared_address(rest.job_barriers)); }

  __device__ uint32_t rows_to_quantize(uint32_t stage) const {
    constexpr int kBytes = kDesign.stage_bytes_to_quantize();
    static_assert(!kKernel.quantizes() || kBytes <= std::max(sizeof(Inputs), sizeof(Weights)));
    return ptx::shared_address(kBytes <= sizeof(Inputs) ? &inputs[stage][0][0][0]
                                                        : weights[stage][0]);
  }

  // Where a step's codes are swizzled, its scales follow them all, with those of tokens 32 apart
  // side by side.
  __device__ static uint32_t scales_of(uint32_t token) {
    return kKernel.tokens * kInputRowBytes + (token % 32 * (kKernel.tokens / 32) + token / 32) * 16;
  }

  static_assert(kWarpgroups + 2 < kFirstFreeBarrier);
  __device__ static void sync_consumers() { ptx::sync_at(kWarpgroups + 2, 128 * kWarpgroups); }

  // A loading warp tells the scheduler that its job has so many stages left, which last about as
  // long as finding the next takes.
  static constexpr int kAskStages = 4;
  __device__ static void ask_for_job() { ptx::arrive_at(kWarpgroups + 1, 64); }
  __device__ static void wait_to_be_asked() { ptx::sync_at(kWarpgroups + 1, 64); }

  Inputs inputs[kStages];  // perhaps swizzled, so at a multiple of 1024 bytes
  Weights weights[kStages];
  Rest rest;
  uint64_t stage_barriers[kStages][2];
};

// Calls visit(stage) for each of a job's stages, and then releases it. For a consumer warp.
template <typename Config, int kStages, typename Visitor>
__device__ __forceinline__ void for_each_stage(Ring<kStages>& ring, int stages, Visitor visit) {
  ring.for_each(stages, [&] {
    ring.wait_until_full();
    visit(ring.stage());
    if constexpr (Config::kDesign.releasing_lanes == 1) {
      __syncwarp();
      if (!ptx::elect()) return;
    }
    ptx::arrive(ring.empty(), 1);
  });
}

}  // namespace anyfp4::core::jobs
