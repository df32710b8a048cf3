// The GEMM of last resort, for MXFP4 layers with a row whose scales lie too far apart for 16-bit
// weights. It sums each block in FP32 and scales the sum, so it holds every legal scale.
//
// A block has 16 rows x 8 tokens. Its warps share out the rows, and lanes the scale blocks.
#pragma once

#include "cuda/stages/block.cuh"
#include "cuda/stages/epilogue.cuh"
#include "families/portable/kernels.h"

namespace anyfp4::core::portable {

template <typename T, typename L, int kBlock, int kIndex>
__global__ void __maxnreg__(kKernels[kIndex].registers)
    scalar(const __grid_constant__ BlockParams params) {
  static constexpr Kernel kKernel = kKernels[kIndex];
  constexpr int kTokens = kKernel.tokens;
  extern __shared__ __align__(128) uint8_t shared[];

  const Block block(params, L{}, {&kKernel, kKernel.row_warps, kKernel.k_warps}, shared);
  if (block.empty()) return;
  block.wait_for_input();
  const Packed& packed = block.gemm.weights;
  const Geometry geometry{packed.geometry.rows, packed.geometry.columns, kBlock};
  const uint8_t* weights = packed.expert_data(block.tile.expert);
  const Sums staged(block, 1, block.gemm.schedule.tile_tokens);
  const T* x[kTokens];
#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
    x[token] = block.input_row<T>(token);
  }

  for (int row = block.warp; row < block.rows; row += block.threads / 32) {
    const int stored = packed.stored_row<L>(block.first_row + row);
    float totals[kTokens] = {};
    for (int index = threadIdx.x; index < block.gemm.inputs / kBlock; index += 32) {
      float sums[kTokens] = {};
#pragma unroll 2
      for (int column = index * kBlock; column < (index + 1) * kBlock; ++column) {
        const float code = e2m1_value(L::code(weights, geometry, stored, column));
#pragma unroll
        for (int token = 0; token < kTokens; ++token) {
          if (token < block.tile.count) sums[token] += code * static_cast<float>(x[token][column]);
        }
      }
      const float scale = stored_scale_value(
          packed.scale_code, *packed.block_scale<L>(geometry, block.tile.expert, stored, index));
#pragma unroll
      for (int token = 0; token < kTokens; ++token) totals[token] += sums[token] * scale;
    }
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      for (int distance = 16; distance > 0; distance /= 2) {
        totals[token] += __shfl_xor_sync(~0U, totals[token], distance);
      }
      if (threadIdx.x == 0 && token < block.tile.count) *staged.at(0, token, row) = totals[token];
    }
  }

  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncthreads();
  finish_tokens<T, 1>(block, staged, 0, 1.0F);
}

}  // namespace anyfp4::core::portable
