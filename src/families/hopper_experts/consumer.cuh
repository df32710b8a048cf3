// A consumer warpgroup's way through the ring, at the width that a job's tokens need.
//
// It decodes a stage, multiplies, and waits, and the other warpgroups' MMAs fill its gaps. Decoding
// ahead, as hopper_linear/main_loop.cuh does, takes registers that aren't there. And with several
// widths in one kernel, ptxas runs every MMA alone if any is still in flight at the end of a loop.
#pragma once

#include "cuda/jobs/output.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/stages/operands.cuh"
#include "families/hopper_experts/kernels.h"
#include "families/hopper_experts/quantize.cuh"

namespace anyfp4::core::hopper_experts {

template <int kScaleBlock, int kIndex>
struct ConfigOf {
  static constexpr jobs::Design kDesign = design_of(kKernels[kIndex]);
  static constexpr int kBlock = kScaleBlock;

  struct Scratch {
    uint2 table[kDesign.kernel.is_fp8() ? 256 : 1];  // of FP8 weights
  };

  __device__ static float sums_factor(ScaleCode code) {
    return kDesign.kernel.is_fp8() ? fp8_sums_factor(code) : core::sums_factor(code);
  }
};

template <typename T, int kBlock, int kIndex>
class Consumer {
  using Memory = jobs::Shared<ConfigOf<kBlock, kIndex>>;
  static constexpr Kernel kKernel = kKernels[kIndex];
  static constexpr int kMultiple = Memory::kDesign.token_multiple;
  // MMAs to decode before any is issued. One other warpgroup can't fill a whole step's gap.
  static constexpr int kBatch = Memory::kWarpgroups == 2 ? 2 : 4;
  using Output = jobs::Output<T, ConfigOf<kBlock, kIndex>>;
  using Sums = typename Output::Sums;

 public:
  using Config = ConfigOf<kBlock, kIndex>;
  using Quantizer = Fp8Rows<kBlock>;

  __device__ static void prepare(Memory& shared, const jobs::Params& params, int thread) {
    if (kKernel.is_fp8() && thread < 256) {
      shared.rest.scratch.table[thread] =
          fp8_magnitudes(params.gemms[0].step.weights.scale_code, thread);
    }
  }

  __device__ Consumer(const jobs::Params& params, const Memory& shared, int warp)
      : weights_(ptx::shared_address(shared.weights[0][warp]),
                 ptx::shared_address(shared.rest.scratch.table),
                 params.gemms[0].step.weights.scale_code),
        ring_(shared.stage_ring()),
        inputs_(jobs::uniform(ptx::operand_address(ptx::shared_address(shared.inputs)))),
        output_(params, shared, warp) {}

  __device__ __forceinline__ bool run(const jobs::Job<Config>& job, int tokens) {
    const int steps = jobs::uniform(job.steps);
    if (!output_.has_slab(job)) return false;
    Sums sums;
    with_constant<kMultiple, kKernel.tokens, kMultiple>(
        tokens, [&]<int kWidth>() { multiply_at<kWidth>(steps, sums); });
    output_.finish(job, tokens, sums, [] {});
    return true;
  }

  __device__ auto& ring() { return ring_; }

 private:
  // A stage's first reads, which can go under the last one's MMAs. In FP8 any more would hold
  // those up for longer than it saves.
  __device__ __forceinline__ void start_stage() {
    ring_.wait_until_full();
    const uint32_t offset = ring_.stage() * sizeof(typename Memory::Weights);
    if constexpr (kKernel.is_fp8()) {
      weights_.read_scales(offset);
    } else {
      weights_.read(offset);
    }
  }

  // The widest tile takes two wgmmas. Unless they meet at the same sum whatever the width, ptxas
  // runs each alone.
  template <int kWidth>
  __device__ __forceinline__ static void issue(Sums& sums, const uint32_t (&a)[4], uint32_t x,
                                               bool add) {
    constexpr int kFirst = kKernel.tokens > 256 ? std::min(kWidth, 128) : kWidth;
    ptx::wgmma<T, kFirst>(sums, a, x, add);
    if constexpr (kFirst < kWidth) {
      ptx::wgmma<T, kWidth - kFirst, kFirst / 8>(sums, a, x + kFirst * kInputRowBytes / 16, add);
    }
  }

  template <int kWidth>
  __device__ __forceinline__ void multiply_at(int steps, Sums& sums) {
    int done = 0;
    start_stage();
#pragma unroll 1
    do {
#pragma unroll
      for (int step = 0; step < Memory::kSteps; ++step) {
        // A step past the end meets zeros in x. It repeats the last one's weights, since TMA's
        // zeros would be scales that FP16 can't hold.
        const uint32_t offset = ring_.stage() * sizeof(typename Memory::Weights) +
                                (step > 0 && done + step < steps ? Memory::kStripBytes / 2 : 0);
        const uint32_t x = inputs_ + ring_.stage() * (sizeof(typename Memory::Inputs) / 16) +
                           step * (kKernel.tokens * kInputRowBytes / 16);
        if (step > 0 || kKernel.is_fp8()) weights_.read(offset);
#pragma unroll
        for (int first = 0; first < 4; first += kBatch) {
          uint32_t a[kBatch][4];
#pragma unroll
          for (int i = 0; i < kBatch; ++i) weights_.decode(first + i, a[i]);
          ptx::pin(a);
          ptx::wgmma_fence();
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            issue<kWidth>(sums, a[i], x + 2 * (first + i), step + first + i > 0 || done > 0);
          }
        }
      }
      ptx::wgmma_commit();
      const uint32_t spent = ring_.empty();
      ring_.advance();
      if (done + Memory::kSteps < steps) start_stage();
      ptx::wgmma_wait<0>();
      if (ptx::elect()) ptx::arrive(spent, 1);
    } while ((done += Memory::kSteps) < steps);
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) ptx::pin(sums[i]);
  }

  Operands<T, kBlock> weights_;
  Ring<Memory::kStages> ring_;
  const uint32_t inputs_;
  Output output_;
};

}  // namespace anyfp4::core::hopper_experts
