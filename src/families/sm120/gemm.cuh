// The GEMM on SM120's block-scaled MMAs: NVFP4 x NVFP4, MXFP4 x MXFP4 and MXFP4 x MXFP8.
//
// It is the portable prefill kernel with nothing to decode, and finds its tile, gathers its rows
// and finishes its sums as that does. Weights, in the Blackwell layout, are the MMA's A operand. A
// warp owns 32 rows and all of the tile's tokens, and a stage is 128 columns.
//
// By the data sheet an SM does one MMA in four cycles. In the largest tile the loads from shared
// memory then take under half of that time, and a stage's one barrier comes every 2048 cycles, so
// operands need no second set of registers. The smaller tiles fit two blocks to an SM, where one's
// epilogue overlaps the other's MMAs.
#pragma once

#include "cuda/ptx/block_scaled.cuh"
#include "cuda/stages/epilogue.cuh"
#include "families/sm120/pipes.cuh"

namespace anyfp4::core::sm120 {

template <typename T, int kIndex>
__global__ void __maxnreg__(kKernels[kIndex].registers)
    gemm(const __grid_constant__ Params params) {
  static constexpr Kernel kKernel = kKernels[kIndex];
  constexpr Launch kLaunch{&kKernel, kKernel.row_warps};
  constexpr StageLayout kStage(kKernel);
  constexpr int kStrips = kKernel.strips;
  constexpr int kStages = kKernel.stages;
  constexpr int kTokens = kKernel.tokens;
  using Inputs = InputPipe<uint8_t, kStage.input_row_bytes, kTokens, kLaunch.threads()>;
  static_assert(shared_bytes(kKernel) <= kPortableSharedBytes);
  static_assert(kTokens <= kLaunch.threads(), "a thread for each token's scales");
  extern __shared__ __align__(128) uint8_t shared[];

  const Block block(params, BlackwellLayout{}, kLaunch, shared);
  if (block.empty()) return;
  const uint32_t stages = ptx::shared_address(block.storage);
  const int steps = block.gemm.weights.geometry.columns / step_columns(kKernel);

  const WeightPipe<kIndex> weights(block, stages);
#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) {
    weights.copy(step * kStage.bytes, step, step < steps);
  }
  const Inputs inputs(block, block.gemm.x_stride, stages + kStage.inputs);
  const InputScalePipe<kIndex> input_scales(block, params.x_block_scales,
                                            stages + kStage.input_scales);
  const auto copy_x = [&](uint32_t offset, int step) {
    inputs.copy(offset, step);
    input_scales.copy(offset, step, step < steps);
    ptx::commit_copies();
  };
  block.wait_for_input();
#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) copy_x(step * kStage.bytes, step);
  const float* factors = block.token_factors<kTokens>(1);

  float sums[kStrips][kTokens / 8][4] = {};
  uint32_t stage = 0;
  uint32_t spent = (kStages - 1) * kStage.bytes;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    // After the barrier this stage has arrived, and all warps have read the last one.
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
    uint32_t words[kStrips][4];
#pragma unroll
    for (int mma = 0; mma < Inputs::kMmas; ++mma) {
      constexpr int kMmasToAHalf = Inputs::kMmas / 2;
      uint32_t widened[kStrips][4];
      uint32_t a_scales[kStrips];
      uint32_t b[kTokens / 16][4];
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        if (mma % kMmasToAHalf == 0) weights.read_codes(stage, s, mma / kMmasToAHalf, words[s]);
        ptx::widen_codes(words[s][mma % 2 * 2], words[s][mma % 2 * 2 + 1], widened[s]);
        a_scales[s] = weights.read_scales(stage, s, mma);
      }
      const auto& a = kKernel.input == InputFormat::kMxfp8 ? widened : words;
      inputs.read(stage, mma, b);
#pragma unroll
      for (int i = 0; i < kTokens / 8; ++i) {
        const uint32_t b_scales = input_scales.read(stage, i, mma);
#pragma unroll
        for (int s = 0; s < kStrips; ++s) {
          ptx::scaled_mma<kKernel.input>(sums[s][i], a[s], a_scales[s], b[i / 2][i % 2 * 2],
                                         b[i / 2][i % 2 * 2 + 1], b_scales);
        }
      }
      // The refill comes after the first MMAs, which then cover its instructions.
      if (const int ahead = step + kStages - 1; mma == 0) {
        weights.copy(spent, ahead, ahead < steps);
        copy_x(spent, ahead);
      }
    }
    spent = stage;
    stage = stage == (kStages - 1) * kStage.bytes ? 0 : stage + kStage.bytes;
  }
  ptx::wait_for_copies<0>();  // The last steps filled their stages with zeros.

  finish_block<T, 1, slice_tokens(kLaunch, pipeline_bytes(kKernel))>(block, sums, factors);
}

}  // namespace anyfp4::core::sm120
