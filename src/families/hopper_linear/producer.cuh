// The warpgroup that keeps a block's ring full.
//
// TMA takes 70 ns over any copy, however small, so a stage is two boxes: the weights
// and x. Different threads ask for them, so that the weights are on their way before the previous
// kernel has ended.
//
// A box can't end inside a step, so for a ragged x all 128 threads fetch the rows with cp.async,
// and swizzle them as TMA would have. As in CUTLASS's cp.async main loop, the barrier alone stands
// between those copies and wgmma.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/memory.cuh"
#include "families/hopper_linear/pipeline.cuh"

namespace anyfp4::core::hopper_linear {

constexpr int kProducerThreads = 128;

// One for the weights, and the rest for x.
__device__ inline int producer_arrivals(const Params& params) {
  return 1 + (params.ragged ? kProducerThreads : 1);
}

template <int kBlock, int kIndex>
__device__ __forceinline__ void produce(const Params& params, uint32_t shared, uint32_t thread) {
  static constexpr Kernel kKernel = kKernels[kIndex];
  constexpr WgmmaLayout kLayout(kKernel);
  constexpr int kSteps = kLayout.stage_steps;
  constexpr int kStepBytes = step_columns(kKernel) / 64 * TiledLayout::tile_bytes(kBlock);
  constexpr int kTokensPerPass = kProducerThreads / 8;
  constexpr int kPasses = kKernel.tokens / kTokensPerPass;

  const Gemm& gemm = params.gemm;
  const bool ragged = !kKernel.is_fp8() && params.ragged;
  if (!ragged && thread != 0 && thread != 32) return;
  if (ragged || thread != 0) ptx::follow_previous_kernel();
  const StepRange<kSteps> steps(params);
  const uint32_t token = thread / 8;
  const uint32_t piece = thread % 8;
  const int64_t stride_bytes = 2 * gemm.x_stride;
  const uint32_t row_bytes = 2U * gemm.inputs;
  Ring<kLayout.stages> ring(shared + kLayout.barriers);

  for_each_tile<kKernel.tokens, kKernel.row_warps / 4, false>(params, [&](const Task& task) {
    const TokenTile& tile = task.tile;
    // Strips past the last give junk that nothing stores.
    const int first_strip = task.first_row / kStripRows;
    const uint32_t x_bytes = step_bytes(tile.count);
    for (int step = steps.first; step < steps.end; step += kSteps, ring.advance()) {
      ring.wait_until_empty();
      const uint32_t x_to = shared + kLayout.inputs + ring.stage() * kLayout.input_bytes;
      if (thread == 0) {
        ptx::arrive_expecting(ring.full(), kSteps * kKernel.row_warps * kStepBytes);
        ptx::copy_box(shared + kLayout.weights + ring.stage() * kLayout.weight_bytes,
                      &params.weights, step * (kStepBytes / 8), first_strip, ring.full(),
                      params.cache_policy);
      } else if (!ragged) {
        ptx::arrive_expecting(ring.full(), kSteps * x_bytes);
        ptx::copy_box(x_to, &params.x[tile.count < kKernel.tokens], 0, tile.first, step,
                      ring.full());
      }
      if (!ragged) continue;
      // Missing tokens are never copied. They give junk that nothing stores.
      const uint32_t offset = static_cast<uint32_t>(step) * kInputRowBytes + 16 * piece;
      const uint8_t* from =
          static_cast<const uint8_t*>(gemm.x) + (tile.first + token) * stride_bytes + offset;
      const uint32_t to = x_to + token * kInputRowBytes + (piece ^ token % 8) * 16;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
        for (int i = 0; i < kSteps; ++i) {
          ptx::copy_async<16>(to + i * x_bytes + pass * kTokensPerPass * kInputRowBytes,
                              from + pass * kTokensPerPass * stride_bytes + i * kInputRowBytes,
                              token + pass * kTokensPerPass < tile.count,
                              offset + i * kInputRowBytes < row_bytes);
        }
      }
      ptx::arrive_after_copies(ring.full());
    }
  });
  // A thread's copies must not outlive it.
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

}  // namespace anyfp4::core::hopper_linear
