// What a GEMM block that takes one tile does before its main loop: find its work, and fetch what
// its epilogue will need, so that no cold load is left for the end.
#pragma once

#include "cuda/block_params.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/stages/search.cuh"

namespace anyfp4::core {

class Block : public Team {
 public:
  // The shuffles tell the compiler that a warp's numbers are the same in all its lanes.
  template <typename L>
  __device__ Block(const BlockParams& params, L /*layout*/, const Launch& launch, uint8_t* shared)
      : Team(launch.rows(), launch.threads(), shared, header_bytes(launch)),
        gemm(params.gemm),
        k_warp(launch.k_warps > 1 ? __shfl_sync(~0U, threadIdx.y, 0) : 0),
        row_warp(__shfl_sync(~0U, threadIdx.z, 0)),
        warp(k_warp + launch.k_warps * row_warp) {
    thread = threadIdx.x + 32 * warp;
    first_row = params.row_block(blockIdx.x) * rows;
    // The previous kernel may be writing the ids or the schedule that say which weights are ours.
    if (gemm.stage == Stage::kExpertsUp) ptx::follow_previous_kernel();
    const int group = blockIdx.y + blockIdx.z * gridDim.y;
    const int index = group * params.group + params.tile_in_group(blockIdx.x);
    tile = gemm.searches() ? search_for_tile(*this, gemm, index) : gemm.tile(index);
    if (empty()) {
      wait_for_input();
      return;
    }
    // These are complete once all copies are, and the block has synchronized.
    // A warp has at most 128 rows, so there is a thread for every four.
    if (const int row = 4 * thread; row < min(rows, gemm.weights.geometry.rows - first_row)) {
      const int64_t index = gemm.weights.row_index(tile.expert, first_row + row);
      const float* scales = gemm.weights.row_scale<L>(tile.expert, first_row + row);
      const uint32_t to = ptx::shared_address(row_scales + row);
      if (gemm.weights.has_expert_scales<L>()) {
#pragma unroll
        for (int i = 0; i < 4; ++i) ptx::copy_async<4>(to + 4 * i, scales);
      } else {
        ptx::copy_async<16>(to, scales);
      }
      if (gemm.weights.bias != nullptr) {
        ptx::copy_async<16>(ptx::shared_address(bias + row), gemm.weights.bias + index);
      }
    }
  }

  // An empty block must leave at once.
  __device__ bool empty() const { return tile.count == 0; }

  // Of this warp, which has `strips` of them.
  __device__ uint32_t first_strip(int strips) const {
    return static_cast<uint32_t>(first_row) / kStripRows + row_warp * strips;
  }

  // Call after starting the first loads of weights, and before touching x.
  __device__ void wait_for_input() const {
    if (gemm.stage != Stage::kExpertsUp) ptx::follow_previous_kernel();
  }

  // Where the output for one of the tile's tokens goes.
  __device__ int row_of(int token) const {
    return gemm.searches() ? slots[token] : tile.first + token;
  }

  // The row of x for one of the tile's tokens. Those past its end repeat the last.
  __device__ int x_row(int token) const { return gemm.x_row(row_of(min(token, tile.count - 1))); }

  // The same for several.
  template <int kCount>
  __device__ std::array<uint32_t, kCount> x_rows(int first_token, int token_step) const {
    std::array<uint32_t, kCount> rows;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      rows[i] = row_of(min(first_token + i * token_step, tile.count - 1));
    return gemm.x_rows(rows);
  }

  template <typename T>
  __device__ const T* input_row(int token) const {
    return static_cast<const T*>(gemm.x) + x_row(token) * gemm.x_stride;
  }

  // For a quantized x: `factor` times each token's scale, to be read after a barrier.
  template <int kTokens>
  __device__ const float* token_factors(float factor) const {
    auto* factors = reinterpret_cast<float*>(slots + kTokens);
    const float scale = gemm.x_scales[x_row(thread)];
    if (thread < kTokens) factors[thread] = scale * factor;
    return factors;
  }

  const GemmStep& gemm;
  const int k_warp;
  const int row_warp;
  const int warp;
};

}  // namespace anyfp4::core
