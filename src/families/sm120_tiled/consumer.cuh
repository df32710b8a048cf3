// A consumer warp's way through the ring, at the width that a job's tokens need.
//
// By the data sheet an SM does one MMA in four cycles, so each of its schedulers has 16 cycles to
// an MMA, and rearranging the weights costs nothing. Shared memory is what could run short. With
// two strips to a warp it is busy for about half of the time, and with one for nine tenths.
#pragma once

#include "cuda/jobs/records.cuh"
#include "cuda/jobs/shared.cuh"
#include "families/sm120_tiled/kernels.h"
#include "families/sm120_tiled/operands.cuh"

namespace anyfp4::core::sm120_tiled {

template <int kIndex>
struct ConfigOf {
  static constexpr jobs::Design kDesign = design_of(kKernels[kIndex]);
  static constexpr int kBlock = block_of(kDesign.kernel.input);

  struct Scratch {};

  // See halved_scales().
  __device__ static float sums_factor(ScaleCode /*code*/) {
    return kDesign.kernel.input == InputFormat::kNvfp4 ? 2 : 1;
  }
};

template <int kIndex>
class Consumer {
  using Memory = jobs::Shared<ConfigOf<kIndex>>;
  static constexpr Kernel kKernel = kKernels[kIndex];
  static constexpr InputFormat kInput = kKernel.input;
  static constexpr int kMultiple = Memory::kDesign.token_multiple;
  static constexpr int kRecordBytes = Memory::kDesign.records().bytes();
  static constexpr int kRecordCodeBytes = Memory::kDesign.records().code_bytes();

 public:
  using Config = ConfigOf<kIndex>;
  using In = void;
  using Sums = float[kKernel.strips][kKernel.tokens / 8][4];
  using Quantizer = jobs::RecordWriter<kInput, Layout::kTiled>;

  __device__ static void prepare(Memory& /*shared*/, const jobs::Params& /*params*/,
                                 int /*thread*/) {}

  __device__ Consumer(const jobs::Params& /*params*/, const Memory& shared, int warp)
      : warp_(warp),
        weights_(ptx::shared_address(shared.weights[0][warp])),
        ring_(shared.stage_ring()),
        codes_(ptx::opaque(ptx::shared_address(shared.inputs[0][0][threadIdx.x % 8]) +
                           threadIdx.x / 8 * 16)),
        scales_(ptx::opaque(
            ptx::shared_address(shared.inputs[0][0][threadIdx.x % 4 * 8 + threadIdx.x / 4]) +
            kRecordCodeBytes)) {}

  __device__ __forceinline__ void multiply(const jobs::Job<Config>& job, int tokens, Sums& sums) {
    const int steps = jobs::uniform(job.steps);
#pragma unroll
    for (auto& strip : sums) {
#pragma unroll
      for (auto& eight : strip) eight[0] = eight[1] = eight[2] = eight[3] = 0;
    }
    const int strips = warp_ + kKernel.row_warps < 4 * jobs::uniform(job.slabs) ? 2 : 1;
    with_constant<1, kKernel.strips, 1>(strips, [&]<int kStrips>() {
      with_constant<kMultiple, kKernel.tokens, kMultiple>(tokens, [&]<int kWidth>() {
        jobs::for_each_stage<Config>(
            ring_, steps, [&](uint32_t stage) { add_stage<kStrips, kWidth>(stage, sums); });
      });
    });
  }

  __device__ __forceinline__ void take_second_strip(int /*tokens*/, Sums& sums) const {
#pragma unroll
    for (int i = 0; i < kKernel.tokens / 2; ++i) sums[0][i / 4][i % 4] = sums[1][i / 4][i % 4];
  }

  __device__ auto& ring() { return ring_; }

 private:
  template <int kStrips, int kWidth>
  __device__ __forceinline__ void add_stage(uint32_t stage, Sums& sums) const {
    // Kept whole, these offsets stay in uniform registers, which a load adds for free.
    const uint32_t weights = ptx::opaque(stage * uint32_t{sizeof(typename Memory::Weights)});
    const uint32_t inputs = ptx::opaque(stage * uint32_t{sizeof(typename Memory::Inputs)});
    Operand a[kStrips][2];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      weights_.read(weights + s * kKernel.row_warps * Memory::kStripBytes, a[s]);
    }
#pragma unroll
    for (int first = 0; first < kWidth; first += 32) {
      const auto b_scales =
          ptx::load_input_scales<uint64_t>(scales_ + inputs + first * kRecordBytes);
      add_eight<0>(inputs, first / 8, a, b_scales, sums);
      add_eight<1>(inputs, first / 8 + 1, a, b_scales, sums);
      if (first + 16 == kWidth) break;
      // Otherwise ptxas starts nearly all of a stage's loads at once, and spills to make room.
      if (first == 32) __syncwarp();
      add_eight<2>(inputs, first / 8 + 2, a, b_scales, sums);
      add_eight<3>(inputs, first / 8 + 3, a, b_scales, sums);
    }
  }

  // Lane t of a quad has the scales of the t-th eight of 32 tokens.
  template <int kLane, int kStrips>
  __device__ __forceinline__ void add_eight(uint32_t inputs, int eight,
                                            const Operand (&a)[kStrips][2], uint64_t b_scales,
                                            Sums& sums) const {
    uint32_t b[4];
    ptx::load_matrices(b, codes_ + inputs + 8 * eight * kRecordBytes);
    const auto add = [&]<int kMma>() {
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        ptx::scaled_mma<kInput, scale_pair_of(kInput, kMma), kLane>(
            sums[s][eight], a[s][kMma].codes, a[s][kMma].scales, b[2 * kMma], b[2 * kMma + 1],
            b_scales >> 32 * kMma);
      }
    };
    add.template operator()<0>();
    add.template operator()<1>();
  }

  const int warp_;
  const Operands<kInput> weights_;
  Ring<Memory::kStages> ring_;
  const uint32_t codes_;  // of x, like the next
  const uint32_t scales_;
};

}  // namespace anyfp4::core::sm120_tiled
