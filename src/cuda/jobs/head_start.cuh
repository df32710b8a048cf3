// While the sort runs, memory would stand idle. So each block guesses its first job, as if every
// expert with a token had one tile, and sends for the start of those weights.
#pragma once

#include "cuda/jobs/params.h"
#include "cuda/ptx/memory.cuh"

namespace anyfp4::core::jobs {

// For a whole block, and the tiled layout. `busy` is 32 words of zeros. The ids are older than the
// sort.
__device__ inline void prefetch_first_job(const Params& params, uint32_t* busy, int thread) {
  const JobGemm& gemm = params.gemms[0];
  const GemmStep& step = gemm.step;
  if (params.finds_experts) {
#pragma unroll 2
    for (int slot = thread; slot < step.schedule.slots; slot += 32 * blockDim.y) {
      const int expert = step.routing.expert_of(slot);
      if (expert >= 0 && expert < 32 * 32) atomicOr(busy + expert / 32, 1U << expert % 32);
    }
    __syncthreads();
  }
  if (thread >= 32) return;

  const uint32_t row_block = blockIdx.x % params.order.parts[kFirstGemm];
  int expert = blockIdx.x / params.order.parts[kFirstGemm];
  if (params.finds_experts) {
    int skipped = expert;
    int word = 0;
    for (; word < 32 && __popc(busy[word]) <= skipped; ++word) skipped -= __popc(busy[word]);
    if (word == 32) return;
    const bool is_it = __popc(busy[word] & ((2U << thread) - 1)) > skipped;
    expert = 32 * word + __ffs(__ballot_sync(~0U, is_it)) - 1;
  }
  const Packed& weights = step.weights;
  const int row = gemm.first_band(row_block) * kSlabRows + thread * kStripRows;
  const int end = min(gemm.first_band(row_block + 1) * kSlabRows, weights.geometry.rows);
  if (expert >= step.routing.experts || row >= end) return;
  ptx::prefetch_bytes(
      weights.expert_data(expert) + TiledLayout::tile_offset(weights.geometry, row, 0),
      params.head_bytes);
}

}  // namespace anyfp4::core::jobs
