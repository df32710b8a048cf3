// Memory would stand idle while the sort runs, and while the scheduler looks up a first job. So
// each block sends for the start of the weights of the job with its own number, whichever block
// gets it. All of this is for the tiled layout.
#pragma once

#include "cuda/jobs/shared.cuh"
#include "cuda/ptx/memory.cuh"

namespace anyfp4::core::jobs {

__device__ inline int first_tile(const Params& params) {
  return blockIdx.x / params.order.parts[kFirstGemm];
}

// For one warp.
__device__ inline void prefetch_first_job(const Params& params, int expert) {
  const JobGemm& gemm = params.gemms[0];
  const Packed& weights = gemm.step.weights;
  const uint32_t row_block = blockIdx.x % params.order.parts[kFirstGemm];
  const int row = gemm.first_band(row_block) * kSlabRows + threadIdx.x * kStripRows;
  const int end = min(gemm.first_band(row_block + 1) * kSlabRows, weights.geometry.rows);
  if (expert >= gemm.step.routing.experts || row >= end) return;
  ptx::prefetch_bytes(
      weights.expert_data(expert) + TiledLayout::tile_offset(weights.geometry, row, 0),
      params.head_bytes);
}

// For a whole block, before its wait. `busy` is 32 words of zeros. The ids are older than the sort.
__device__ inline void guess_first_job(const Params& params, uint32_t* busy, int thread) {
  const GemmStep& step = params.gemms[0].step;
  const bool searches = params.first_tiles == FirstTiles::kOneToABusyExpert;
  if (!searches && params.first_tiles != FirstTiles::kOneToAnExpert) return;
  if (searches) {
#pragma unroll 2
    for (int slot = thread; slot < step.schedule.slots; slot += 32 * blockDim.y) {
      const int expert = step.routing.expert_of(slot);
      if (expert >= 0 && expert < 32 * 32) atomicOr(busy + expert / 32, 1U << expert % 32);
    }
    __syncthreads();
  }
  if (thread >= 32) return;

  int expert = first_tile(params);
  if (searches) {
    int skipped = expert;
    int word = 0;
    for (; word < 32 && __popc(busy[word]) <= skipped; ++word) skipped -= __popc(busy[word]);
    if (word == 32) return;
    const bool is_it = __popc(busy[word] & ((2U << thread) - 1)) > skipped;
    expert = 32 * word + __ffs(__ballot_sync(~0U, is_it)) - 1;
  }
  prefetch_first_job(params, expert);
}

// For one warp, after the wait. A short sort has ended sooner than a guess would.
__device__ inline void read_first_job(const Params& params) {
  const Schedule& schedule = params.gemms[0].step.schedule;
  if (params.first_tiles != FirstTiles::kFromSort) return;
  if (first_tile(params) >= schedule.tile_count) return;
  // In one load, from L2.
  const auto* words = reinterpret_cast<const int4*>(schedule.tiles + first_tile(params));
  const auto tile = std::bit_cast<TokenTile>(__ldcg(words));
  if (tile.count > 0) prefetch_first_job(params, tile.expert);
}

}  // namespace anyfp4::core::jobs
