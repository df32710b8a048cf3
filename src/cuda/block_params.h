// The parameters of a GEMM whose blocks each take one tile; see stages/block.cuh.
#pragma once

#include "cuda/tiles.h"
#include "layer/steps.h"

namespace anyfp4::core {

// Blocks are (32, k_warps, row_warps). Token tiles are taken in groups: blockIdx.x runs through a
// group's tiles for each block of rows in turn, and y and z number the groups. The blocks that run
// together then share both weights and x in L2.
struct BlockParams {
  BlockParams(const GemmStep& step, const Kernel& kernel)
      : gemm(step),
        group(tiles_in_group(kernel, step.schedule.tile_count, step.routing.experts)),
        divisor(group) {}

  constexpr int row_block(uint32_t block) const { return divisor.divide(block); }
  constexpr int tile_in_group(uint32_t block) const {
    return static_cast<int>(block) - row_block(block) * group;
  }

  GemmStep gemm;
  int group;
  GroupDivisor divisor;
};

}  // namespace anyfp4::core
