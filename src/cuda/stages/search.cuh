// How a block finds its tile in a small batch, with no sort before it.
//
// Every slot stands for a tile, but only each tile_tokens-th slot of an expert has one that isn't
// empty: itself and the expert's next slots. So the weights are still read once.
#pragma once

#include "cuda/stages/team.cuh"
#include "layer/steps.h"

namespace anyfp4::core {

// For a whole block. Leaves the tile's slots in team.slots.
__device__ inline TokenTile search_for_tile(const Team& team, const GemmStep& gemm, int own_slot) {
  static_assert(kMostSearchedSlots == 64, "a bit for each");
  const Routing& routing = gemm.routing;
  const Schedule& schedule = gemm.schedule;
  const int lane = threadIdx.x;
  const int low = lane < schedule.slots ? routing.expert_of(lane) : -1;
  const int high = lane + 32 < schedule.slots ? routing.expert_of(lane + 32) : -1;
  const int expert = __shfl_sync(~0U, own_slot < 32 ? low : high, own_slot);
  if (own_slot >= schedule.slots || expert < 0) return {};

  const uint64_t same =
      __ballot_sync(~0U, low == expert) | uint64_t{__ballot_sync(~0U, high == expert)} << 32;
  const uint64_t onward = same >> own_slot;
  if ((__popcll(same) - __popcll(onward)) % schedule.tile_tokens != 0) return {};
    // Not a loop over the block: after one whose count differs between lanes, ptxas no longer keeps
    // the main loop's counters in uniform registers.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int distance = lane + 32 * half;
    const int token = __popcll(onward) - __popcll(onward >> distance);
    if (team.thread < 32 && (onward >> distance & 1) != 0 && token < schedule.tile_tokens) {
      team.slots[token] = own_slot + distance;
    }
  }
  __syncthreads();
  return {expert, own_slot, min(__popcll(onward), schedule.tile_tokens)};
}

}  // namespace anyfp4::core
