// A block that fills its SM has nothing to hide its first loads under. So while it waits for them,
// it has L2 fetch the first weights of the block that will start about a wave later.
#pragma once

#include "cuda/block_params.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/memory.cuh"

namespace anyfp4::core::portable {

// The first 128 columns of each strip, and its rows' scales. For the tiled layout, and blocks with
// 16 threads to each strip of their `rows`.
template <int kBlock>
__device__ inline void prefetch_for_next_wave(const BlockParams& params, int rows, int thread) {
  static_assert(2 * TiledLayout::tile_bytes(kBlock) <= 15 * 128);
  if (params.gemm.searches()) return;
  const uint32_t later = blockIdx.x + ptx::about_the_sm_count();
  const uint32_t block = later % gridDim.x;
  const int group = blockIdx.y + blockIdx.z * gridDim.y + later / gridDim.x;
  const TokenTile tile = params.gemm.tile(group * params.group + params.tile_in_group(block));

  const Packed& weights = params.gemm.weights;
  const Geometry geometry{weights.geometry.rows, weights.geometry.columns, kBlock};
  const int row = params.row_block(block) * rows + thread / 16 * kStripRows;
  if (tile.count == 0 || row >= geometry.rows) return;
  const int offset = thread % 16 * 128;
  if (offset < min(2, geometry.columns / 64) * TiledLayout::tile_bytes(kBlock)) {
    ptx::prefetch_line(weights.expert_data(tile.expert) +
                       TiledLayout::tile_offset(geometry, row, 0) + offset);
  } else if (thread % 16 == 15) {
    ptx::prefetch_line(weights.row_scale<TiledLayout>(tile.expert, row));
  }
}

}  // namespace anyfp4::core::portable
