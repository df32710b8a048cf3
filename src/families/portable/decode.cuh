// The GEMM for a few tokens, where the only cost is reading the weights.
//
// Weights are the MMA's A operand. K may be taken in any order as long as x agrees, so a lane owns
// a whole chunk of rows g and g + 8: one 16-byte read each, and a scale is decoded once for all its
// weights. A warp's *step* is thus four chunks, or 128 columns.
//
// A block's warps are arranged row_warps x k_warps. Those of a row take turns at the steps and
// add up in shared memory, which fills the GPU on small layers with no atomics and no second pass.
// Warps don't meet until then: each has a private ring in shared memory that cp.async keeps full.
// (A ring of registers doesn't stay full: ptxas counts all of a loop's loads on one scoreboard, so
// waiting for the oldest waits for the newest.)
#pragma once

#include "cuda/stages/block.cuh"
#include "cuda/stages/epilogue.cuh"
#include "cuda/stages/lane_chunks.cuh"
#include "cuda/stages/params.cuh"
#include "cuda/stages/weight_pipe.cuh"
#include "families/portable/kernels.h"

namespace anyfp4::core::portable {

// A warp's step of x in shared memory: [token][16 pieces of 8 columns]. The fewer the tokens, the
// more lanes copy each, in fewer instructions.
template <typename T, int kTokens>
class StepInputs {
  static constexpr uint32_t kLanes = 32 / kTokens;  // to a token
  static_assert(kLanes <= 16);

 public:
  __device__ StepInputs(const Block& block, uint32_t shared) {
    const uint32_t token = threadIdx.x / kLanes;
    const uint32_t piece = threadIdx.x % kLanes;
    row_ = ptx::opaque(block.input_row<T>(token) + 8 * piece);
    has_token_ = ptx::opaque(uint32_t{token < block.tile.count}) != 0;
    columns_left_ = ptx::opaque(block.gemm.inputs - 8 * piece);
    to_ = ptx::opaque(shared + token * kDecodeRowBytes + piece_offset(piece));
    // An MMA column without a token reads the first one; nothing stores its sums.
    const uint32_t g = threadIdx.x / 4;
    read_ = ptx::opaque(shared + (g < block.tile.count ? g : 0) * kDecodeRowBytes +
                        piece_offset(threadIdx.x % 4 * 4));
  }

  __device__ void copy(uint32_t offset, int step) const {
    const uint32_t column = step * kDecodeStepColumns;
    const int left = columns_left_ - column;
#pragma unroll
    for (int piece = 0; piece < 16; piece += kLanes) {
      // Through L1, since the SM's other warps want the same x.
      ptx::copy_async<16, true>(to_ + offset + piece_offset(piece), row_ + column + 8 * piece,
                                has_token_, 8 * piece < left);
    }
  }

  __device__ uint4 read(uint32_t offset, int piece) const {
    return ptx::load_shared<uint4>(read_ + offset + 16 * piece);
  }

 private:
  const T* row_;
  uint32_t to_;
  uint32_t read_;
  bool has_token_;
  int columns_left_;
};

// The rings hold too little to keep memory busy until the kernel before has ended, so L2 fetches
// the next sixteenth of each strip. Decoding barely outruns memory, and any more would only hold up
// that kernel.
template <int kBlock>
__device__ inline void prefetch_after_rings(const Block& block, int strips, int steps_in_rings) {
  const Packed& weights = block.gemm.weights;
  const int row = (block.first_strip(strips) + threadIdx.x) * kStripRows;
  const int64_t strip_bytes = TiledLayout::tile_offset(weights.geometry, kStripRows, 0);
  const int first = steps_in_rings * 2 * TiledLayout::tile_bytes(kBlock);
  const int64_t bytes = std::min(strip_bytes / 256 * 16, strip_bytes - first);
  if (block.k_warp == 0 && threadIdx.x < strips && row < weights.geometry.rows && bytes > 0) {
    ptx::prefetch_bytes(weights.data + TiledLayout::tile_offset(weights.geometry, row, 0) + first,
                        bytes);
  }
  __syncwarp();
}

template <typename T, typename L, int kBlock, int kIndex>
__global__ void __maxnreg__(kKernels[kIndex].registers)
    decode(const __grid_constant__ BlockParams params) {
  static constexpr Kernel kKernel = kKernels[kIndex];
  constexpr int kStrips = kKernel.strips;
  constexpr int kStages = kKernel.stages;
  extern __shared__ __align__(128) uint8_t shared[];

  const int k_warps = blockDim.y;
  const Block block(params, L{}, {&kKernel, static_cast<int>(blockDim.z), k_warps}, shared);
  if (block.empty()) return;
  const int warp_row = block.row_warp * kStrips * kStripRows;
  const int steps = ceil_div(block.gemm.inputs, kDecodeStepColumns);
  // A stage of the ring is the warp's strips, and then x.
  const uint32_t stage_bytes = decode_stage_bytes(kKernel, block.gemm.schedule.tile_tokens);
  const uint32_t ring = ptx::shared_address(block.storage) + block.warp * kStages * stage_bytes;

  const WeightPipe<L, kBlock, kStrips, 2> weight_pipe(block.gemm.weights, block.tile.expert,
                                                      block.first_strip(kStrips), ring);
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) {
    const int step = block.k_warp + stage * k_warps;
    if (step < steps) weight_pipe.copy(stage * stage_bytes, 2 * step);
  }
  if (L::kLayout == Layout::kTiled && block.gemm.stage == Stage::kLinear) {
    prefetch_after_rings<kBlock>(block, kStrips, kStages * k_warps);
  }
  const StepInputs<T, kKernel.tokens> inputs(block, ring + kStrips * kStepStripBytes);
  const typename LaneChunks<L, kBlock>::Addresses addresses(ring);
  const ScaleDecoder<T, L> decode_scales(block.gemm.weights.scale_code);
  if (block.warp == 0) fetch_params(params);
  block.wait_for_input();
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) {
    const int step = block.k_warp + stage * k_warps;
    if (step < steps) inputs.copy(stage * stage_bytes, step);
    ptx::commit_copies();
  }

  float sums[kStrips][4] = {};
  uint32_t offset = 0;
  for (int step = block.k_warp; step < steps; step += k_warps) {
    ptx::wait_for_copies<kStages - 1>();
    __syncwarp();  // Lanes read what their neighbours copied...
    LaneChunks<L, kBlock> chunks[kStrips];
    uint4 x[4];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) chunks[s].read(addresses, offset + s * kStepStripBytes);
#pragma unroll
    for (int piece = 0; piece < 4; ++piece) x[piece] = inputs.read(offset, piece);
    __syncwarp();  // ...and refill the stage as soon as it is in registers.
    if (const int next = step + kStages * k_warps; next < steps) {
      weight_pipe.copy(offset, 2 * next);
      inputs.copy(offset, next);
    }
    ptx::commit_copies();
    offset = offset == (kStages - 1) * stage_bytes ? 0 : offset + stage_bytes;

#pragma unroll
    for (int piece = 0; piece < 4; ++piece) {
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        uint32_t a[2][4];
        chunks[s].decode(piece, decode_scales, a);
        ptx::mma<T>(sums[s], a[0], x[piece].x, x[piece].y);
        ptx::mma<T>(sums[s], a[1], x[piece].z, x[piece].w);
      }
    }
  }

  ptx::wait_for_copies<0>();  // A warp with no step has still fetched scales for the epilogue.
  __syncthreads();            // The sums take the place of the rings.
  const Sums staged(block, k_warps, block.gemm.schedule.tile_tokens);
#pragma unroll
  for (int s = 0; s < kStrips; ++s) {
    staged.put(block.k_warp, 0, warp_row + s * kStripRows, sums[s]);
  }
  __syncthreads();
  finish_tokens<T, kAnySplits>(block, staged, 0, sums_factor(block.gemm.weights.scale_code));
}

}  // namespace anyfp4::core::portable
