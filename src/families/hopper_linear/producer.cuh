// The warpgroup that keeps a block's ring full.
//
// A stage is two boxes, the weights and x. Different warps ask for them, so that the weights are on
// their way before the previous kernel has ended. A small tile's stage lasts under 200 ns, in which
// such a warp issues only about 40 instructions, so each has a loop of its own with no conditions.
//
// A box can't end inside a step, so for a ragged x all 128 threads fetch the rows with cp.async,
// and swizzle them as TMA would have. As in CUTLASS's cp.async main loop, the barrier alone stands
// between those copies and wgmma.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/stages/params.cuh"
#include "families/hopper_linear/later_rows.cuh"
#include "families/hopper_linear/pipeline.cuh"

namespace anyfp4::core::hopper_linear {

constexpr int kProducerThreads = 128;

// One for the weights, and the rest for x.
__device__ inline int producer_arrivals(const Params& params) {
  return 1 + (params.ragged ? kProducerThreads : 1);
}

template <int kBlock, int kIndex>
class Producer {
  static constexpr Kernel kKernel = kKernels[kIndex];
  static constexpr WgmmaLayout kLayout{kKernel};
  static constexpr int kSteps = kLayout.stage_steps;
  static_assert(kSteps == 1 || !can_pair(kKernel));

 public:
  __device__ Producer(const Params& params, uint32_t shared)
      : params_(params), shared_(shared), steps_(params), ring_(shared + kLayout.barriers) {}

  __device__ __forceinline__ void run(int warp) {
    if (warp > 1) wait_for_barriers<kIndex>(params_);
    if (warp == 3) fetch_params<kMapsBytes>(params_);
    if (!kKernel.is_fp8() && params_.ragged) return load_ragged(warp);
    if (warp == 0) {
      for_each_task(
          [&](const Task& task) { for_each_stage([&](int step) { copy_weights(task, step); }); });
    } else if (warp == 1) {
      for_each_task([&](const Task& task) { load_inputs(task.tile); });
      if (is_paired<kIndex>(params_)) outlast_partner();
    }
  }

 private:
  // The two loading warps find their first tile while the barriers are being made.
  template <typename Visitor>
  __device__ __forceinline__ void for_each_task(Visitor visit) const {
    bool waits = threadIdx.y < kKernel.warps() + 2;
    for_each_tile<kIndex>(params_, [&](const Task& task) {
      if (__all_sync(~0U, waits)) wait_for_barriers<kIndex>(params_);
      waits = false;
      visit(task);
    });
  }

  template <typename Visitor>
  __device__ __forceinline__ void for_each_stage(Visitor visit) {
    int step = steps_.first;
#pragma unroll 1
    do {
      ring_.wait_until_empty();
      visit(step);
      ring_.advance();
    } while ((step += kSteps) < steps_.end);
  }

  __device__ uint32_t inputs() const {
    return shared_ + kLayout.inputs + ring_.stage() * kLayout.input_bytes;
  }

  // Strips past the last give junk that nothing stores.
  __device__ __forceinline__ void copy_weights(const Task& task, int step) const {
    constexpr int kStepBytes = step_columns(kKernel) / 64 * TiledLayout::tile_bytes(kBlock);
    const int narrow = kKernel.row_warps > 4 ? kKernel.row_warps / 4 - task.warpgroups : 0;
    if (!ptx::elect()) return;
    ptx::arrive_expecting(ring_.full(), kSteps * (kKernel.row_warps - 4 * narrow) * kStepBytes);
    ptx::copy_box(shared_ + kLayout.weights + ring_.stage() * kLayout.weight_bytes,
                  &params_.weights[narrow], step * (kStepBytes / 8), task.first_row / kStripRows,
                  ring_.full(), params_.cache_policy);
  }

  __device__ __forceinline__ void load_inputs(const TokenTile& tile) {
    const CUtensorMap* map = &params_.x[tile.count < kKernel.tokens];
    const uint32_t bytes = kSteps * step_bytes(tile.count);
    ptx::follow_previous_kernel();  // Only now, since finding the tile takes divisions.
    if constexpr (can_quantize(kKernel)) wait_for_rows<kKernel.tokens>(params_, tile);
    if (is_paired<kIndex>(params_) && tile.count == kKernel.tokens) {
      // The partner's half may come before this block has announced it, which a barrier allows.
      const uint32_t own = blockIdx.x % 2 * (kKernel.tokens / 2);
      return for_each_stage([&](int step) {
        if (!ptx::elect()) return;
        ptx::arrive_expecting(ring_.full(), bytes);
        ptx::copy_box_to_pair(inputs() + own * kInputRowBytes, map, 0, tile.first + own, step,
                              ring_.full());
      });
    }
    for_each_stage([&](int step) {
      if (!ptx::elect()) return;
      ptx::arrive_expecting(ring_.full(), bytes);
      ptx::copy_box(inputs(), map, 0, tile.first, step, ring_.full());
    });
  }

  // Its warps release this block's stages too, so the barriers must be there until they are done.
  __device__ void outlast_partner() {
#pragma unroll 1
    for (int stage = 0; stage < kLayout.stages; ++stage, ring_.advance()) ring_.wait_until_empty();
  }

  // Missing tokens are never copied. They give junk that nothing stores.
  __device__ __forceinline__ void load_ragged(int warp) {
    constexpr int kTokensPerPass = kProducerThreads / 8;
    constexpr int kUnrolled = is_lean(kKernel) ? 1 : kKernel.tokens / kTokensPerPass;
    const Gemm& gemm = params_.gemm;
    const uint32_t token = 4 * warp + threadIdx.x / 8;
    const uint32_t piece = threadIdx.x % 8;
    const int64_t stride_bytes = 2 * gemm.x_stride;
    ptx::follow_previous_kernel();
    for_each_task([&](const Task& task) {
      const TokenTile& tile = task.tile;
      const uint32_t x_bytes = step_bytes(tile.count);
      for_each_stage([&](int step) {
        if (warp == 0) copy_weights(task, step);
        const uint32_t offset = static_cast<uint32_t>(step) * kInputRowBytes + 16 * piece;
        const uint8_t* from =
            static_cast<const uint8_t*>(gemm.x) + (tile.first + token) * stride_bytes + offset;
        const uint32_t to = inputs() + token * kInputRowBytes + (piece ^ token % 8) * 16;
#pragma unroll(kUnrolled)
        for (int pass = 0; pass < kKernel.tokens / kTokensPerPass; ++pass) {
#pragma unroll
          for (int i = 0; i < kSteps; ++i) {
            ptx::copy_async<16>(to + i * x_bytes + pass * kTokensPerPass * kInputRowBytes,
                                from + pass * kTokensPerPass * stride_bytes + i * kInputRowBytes,
                                token + pass * kTokensPerPass < tile.count,
                                offset + i * kInputRowBytes < 2U * gemm.inputs);
          }
        }
        ptx::arrive_after_copies(ring_.full());
      });
    });
    // A thread's copies must not outlive it.
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

  const Params& params_;
  const uint32_t shared_;
  const StepRange<kSteps> steps_;
  Ring<kLayout.stages> ring_;
};

}  // namespace anyfp4::core::hopper_linear
