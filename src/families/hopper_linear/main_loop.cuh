// A consumer warpgroup's way through the ring.
//
// It decodes a step into one set of registers while the tensor cores read the other, so it waits
// only for the MMAs before last. Below 256 tokens the loop is bound by the instructions that it
// issues, so it has as few conditions as possible, and all else stays in uniform registers.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/stages/operands.cuh"
#include "families/hopper_linear/pipeline.cuh"

namespace anyfp4::core::hopper_linear {

template <typename T, int kBlock, int kIndex>
class MainLoop {
  static constexpr Kernel kKernel = kKernels[kIndex];
  static constexpr WgmmaLayout kLayout{kKernel};
  static constexpr int kSteps = kLayout.stage_steps;
  static constexpr int kTileBytes = TiledLayout::tile_bytes(kBlock);
  using In = std::conditional_t<kKernel.is_fp8(), Fp8, T>;
  using Sums = float[kKernel.tokens / 8][4];

 public:
  // Without the shuffle, ptxas works out where x lies again at every step.
  __device__ MainLoop(const Params& params, uint32_t shared, int strip, int first_stage)
      : weights_(shared + kLayout.weights + strip * kLayout.stage_tiles * kTileBytes,
                 shared + kLayout.table, params.gemm.weights.scale_code),
        ring_(shared + kLayout.barriers, first_stage),
        inputs_(__shfl_sync(~0U, ptx::operand_address(shared + kLayout.inputs), 0)),
        releasing_lanes_(is_paired<kIndex>(params) ? 2 : 1),
        to_block_(is_paired<kIndex>(params) ? ptx::in_block(shared, threadIdx.x % 2) - shared : 0) {
  }

  // Adds `steps` steps, at least one, from the ring's next stage on. Each warp releases a stage
  // `arrivals` times.
  __device__ __forceinline__ void multiply(int steps, int tokens, int arrivals, Sums& sums) {
    second_step_ = step_bytes(tokens) / 16;
    arrivals_ = arrivals;
    releases_ = false;
    uint32_t a[2][4][4];
    ptx::pin(sums);
    ring_.wait_until_full();
    if constexpr (kKernel.is_fp8()) weights_.read_scales(ring_.stage() * kLayout.weight_bytes);
    weights_.read(ring_.stage() * kLayout.weight_bytes);
#pragma unroll 1
    for (; steps > 2; steps -= 2) {
      step<0, false>(a[0], sums);
      step<1 % kSteps, false>(a[1], sums);
    }
    if (steps == 2) {
      step<0, false>(a[0], sums);
      step<1 % kSteps, true>(a[1], sums);
    } else {
      step<0, true>(a[0], sums);
    }
    ptx::pin(sums);
  }

 private:
  // In a pair, each of two lanes tells one of the blocks.
  __device__ __forceinline__ void release() const {
    if (!releases_) return;
    if constexpr (can_pair(kKernel)) {
      ptx::arrive_in_cluster(spent_ + to_block_, arrivals_);
    } else {
      ptx::arrive(spent_, arrivals_);
    }
  }

  template <int kInStage, bool kLast>
  __device__ __forceinline__ void step(uint32_t (&a)[4][4], Sums& sums) {
    constexpr int kNext = (kInStage + 1) % kSteps;
    const uint32_t x =
        inputs_ + ring_.stage() * (kLayout.input_bytes / 16) + kInStage * second_step_;
    const uint32_t empty = ring_.empty();
    if constexpr (kNext == 0 || kLast) ring_.advance();
    const uint32_t next = ring_.stage() * kLayout.weight_bytes + kNext * kTileBytes;

    if constexpr (kKernel.is_fp8() && !kLast) {
      // The barrier, the scales and their rows of the table each wait for the one before, so half
      // of the decoding goes between each two.
      const bool ready = ring_.is_full();
      weights_.decode(0, a[0]);
      weights_.decode(1, a[1]);
      ptx::pin(a[0]);
      ptx::pin(a[1]);
      if (!__all_sync(~0U, ready)) ring_.wait_until_full();
      weights_.read_scales(next);
      weights_.decode(2, a[2]);
      weights_.decode(3, a[3]);
      ptx::pin(a);
      weights_.read(next);
    } else {
#pragma unroll
      for (int mma = 0; mma < 4; ++mma) weights_.decode(mma, a[mma]);
      ptx::pin(a);
      if constexpr (!kLast) {
        if constexpr (kNext == 0) ring_.wait_until_full();
        weights_.read(next);
      }
    }
    ptx::wgmma_fence();
#pragma unroll
    for (int mma = 0; mma < 4; ++mma) ptx::wgmma<In, kKernel.tokens>(sums, a[mma], x + 2 * mma);
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    if constexpr (kInStage == 0) {
      release();
      releases_ = threadIdx.x < releasing_lanes_;
      spent_ = empty;
    }
    if constexpr (kLast) {
      ptx::wgmma_wait<0>();
      release();
    }
  }

  Operands<In, kBlock> weights_;
  Ring<kLayout.stages, kKernel.k_warps> ring_;
  const uint32_t inputs_;
  const uint32_t releasing_lanes_;
  // From this block's shared memory to that of the block that the lane tells.
  const uint32_t to_block_;
  uint32_t second_step_;  // of a stage, from its first
  uint32_t spent_;        // the "empty" barrier of a stage whose MMAs may still be running
  int arrivals_;
  bool releases_;
};

}  // namespace anyfp4::core::hopper_linear
