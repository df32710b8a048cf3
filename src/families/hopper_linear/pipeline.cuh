// What the producers and the consumers of a block agree on: the order of the work.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/stages/ring.cuh"
#include "families/hopper_linear/params.h"

namespace anyfp4::core::hopper_linear {

__device__ inline int rank_in_cluster(const Params& params) {
  return blockIdx.x & ((1 << params.split_bits) - 1);
}

template <int kIndex>
__device__ inline bool is_paired(const Params& params) {
  constexpr bool kCan = can_pair(kKernels[kIndex]);
  return kCan && params.paired;
}

template <int kIndex>
__device__ inline bool swaps_halves(const Params& params) {
  constexpr bool kCan = can_swap(kKernels[kIndex]);
  return kCan && params.split_bits == 1;
}

// Every warp calls this once, before it first uses a barrier in shared memory.
template <int kIndex>
__device__ inline void wait_for_barriers(const Params& params) {
  ptx::sync_block();
  if (is_paired<kIndex>(params)) ptx::sync_cluster();          // Each uses the other's barriers.
  if (swaps_halves<kIndex>(params)) ptx::arrive_at_cluster();  // Likewise, but only at the end.
}

// This block's part of K, in steps. Blocks get whole stages, and each at least one.
template <int kStageSteps>
struct StepRange {
  __device__ explicit StepRange(const Params& params) {
    const int stages = ceil_div(params.steps, kStageSteps);
    const int rank = rank_in_cluster(params);
    first = (stages * rank >> params.split_bits) * kStageSteps;
    end = min((stages * (rank + 1) >> params.split_bits) * kStageSteps, params.steps);
  }

  // How many of them a warpgroup has, if kTurns take the stages in turn.
  template <int kTurns>
  __device__ int count(int turn) const {
    constexpr int kRound = kTurns * kStageSteps;
    const int rest = (end - first) % kRound - turn * kStageSteps;
    return (end - first) / kRound * kStageSteps + min(max(rest, 0), kStageSteps);
  }

  int first;
  int end;
};

struct Task {
  TokenTile tile;
  int first_row;
  int warpgroups;  // that have rows
};

// Calls visit(task) for each of this block's tiles. For whole warps.
template <int kIndex, typename Visitor>
__device__ __forceinline__ void for_each_tile(const Params& params, Visitor visit) {
  constexpr int kTokens = kKernels[kIndex].tokens;
  constexpr int kWarpgroups = kKernels[kIndex].row_warps / 4;
  const uint32_t blocks_per_group = params.row_blocks * params.group;
  const bool paired = is_paired<kIndex>(params);
  const int cluster_bits = paired ? 1 : params.split_bits;
  for (uint32_t first = 0, block = blockIdx.x >> cluster_bits;;
       block += gridDim.x >> cluster_bits) {
    // Divisions would hold up a block's first loads, which a small layer notices.
    if (block >= blocks_per_group) {
      first += block / blocks_per_group * params.group;
      block %= blocks_per_group;
    }
    if (first >= params.tiles) return;
    // The last group may be short. Gaps in it would leave some blocks with an extra tile.
    const uint32_t group = min(params.group, params.tiles - first);
    const int row_block = params.divisors[group < params.group].divide(block);
    if (row_block >= params.row_blocks) return;
    const int first_token = (first + block - row_block * group) * kTokens;
    const int count = min(kTokens, params.tokens - first_token);
    // Only if the vote and the __syncwarp() show ptxas that the lanes stay together does it keep
    // the ring and the descriptors in uniform registers.
    if (!__any_sync(~0U, count > 0)) continue;
    const int own_block = paired ? 2 * row_block + blockIdx.x % 2 : row_block;
    const int narrow_before = own_block - params.wide_blocks;
    visit(Task{{0, first_token, count},
               (own_block * kWarpgroups - max(narrow_before, 0)) * kWarpgroupRows,
               narrow_before < 0 ? kWarpgroups : kWarpgroups - 1});
    __syncwarp();
  }
}

}  // namespace anyfp4::core::hopper_linear
