// What the producers and the consumers of a wgmma block agree on: the order of the work, and the
// ring of stages between them.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/sm90/launch.h"

namespace anyfp4::core::sm90 {

__device__ inline int rank_in_cluster(const WgmmaParams& params) {
  return blockIdx.x & ((1 << params.split_bits) - 1);
}

// This block's part of K, in steps. Blocks get whole stages, and each at least one.
template <int kStageSteps>
struct StepRange {
  __device__ explicit StepRange(const WgmmaParams& params) {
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

struct Work {
  TokenTile tile;
  int first_row;
  int warpgroups;  // that have rows
};

// Calls visit(work) for each of this block's tiles.
template <int kWarpgroups, bool kWholeWarp, typename Visitor>
__device__ __forceinline__ void for_each_tile(const WgmmaParams& params, Visitor visit) {
  const GemmStep& gemm = params.gemm;
  const uint32_t blocks_per_group = params.row_blocks * params.group;
  uint32_t tiles = gemm.schedule.tile_count;
  for (uint32_t first = 0, block = blockIdx.x >> params.split_bits;;
       block += gridDim.x >> params.split_bits) {
    first += block / blocks_per_group * params.group;
    block %= blocks_per_group;
    if (first >= tiles) return;
    // The last group may be short. Gaps in it would leave some blocks with an extra tile.
    const uint32_t group = min(params.group, tiles - first);
    const int row_block = block / group;
    if (row_block >= params.row_blocks) return;
    const TokenTile tile = gemm.tile(first + block % group);
    // Only if the vote and the __syncwarp() show ptxas that the lanes stay together does it keep
    // the ring and the descriptors in uniform registers.
    if (kWholeWarp ? __any_sync(~0U, tile.count > 0) : tile.count > 0) {
      const int narrow_before = row_block - params.wide_blocks;
      visit(Work{tile, (row_block * kWarpgroups - max(narrow_before, 0)) * kWarpgroupRows,
                 narrow_before < 0 ? kWarpgroups : kWarpgroups - 1});
      if constexpr (kWholeWarp) __syncwarp();
    } else if (gemm.schedule.tiles != nullptr) {
      tiles = first + group;  // The sort puts the empty tiles last.
    }
  }
}

// A position in the ring. Each stage has one barrier for "full" and one for "empty".
template <int kStages, int kStride = 1>
class Ring {
  static_assert(kStages % kStride == 0);

 public:
  static constexpr int kBytes = 16 * kStages;

  __device__ explicit Ring(uint32_t barriers, uint32_t stage = 0)
      : barriers_(barriers), stage_(stage) {}

  __device__ void init(int producer_arrivals, int consumer_arrivals) const {
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::init_barrier(barriers_ + 16 * stage, producer_arrivals);
      ptx::init_barrier(barriers_ + 16 * stage + 8, consumer_arrivals);
    }
  }

  __device__ uint32_t stage() const { return stage_; }
  __device__ uint32_t full() const { return barriers_ + 16 * stage_; }
  __device__ uint32_t empty() const { return full() + 8; }
  __device__ bool is_full() const { return ptx::phase_has_ended(full(), parity_); }
  __device__ void wait_until_full() const { ptx::wait_for_phase(full(), parity_); }
  __device__ void wait_until_empty() const { ptx::wait_for_phase(empty(), parity_ ^ 1); }

  // For a producer that looks back at a stage that it has filled.
  __device__ bool is_released() const { return ptx::phase_has_ended(empty(), parity_); }
  __device__ void wait_until_released() const { ptx::wait_for_phase(empty(), parity_); }

  __device__ void advance() {
    if ((stage_ += kStride) < kStages) return;
    stage_ = kStride == 1 ? 0 : stage_ - kStages;
    parity_ ^= 1;
  }

 private:
  uint32_t barriers_;
  uint32_t stage_;
  uint32_t parity_ = 0;
};

}  // namespace anyfp4::core::sm90
