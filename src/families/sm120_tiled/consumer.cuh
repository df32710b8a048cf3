// A consumer warp's way through the ring, at the width that its tokens need.
//
// By the data sheet an SM does one MMA in four cycles, so each of its schedulers has 16 cycles to
// an MMA, and rearranging the weights costs nothing. Shared memory is what could run short. With
// the wide tile it is busy for up to half of the time.
#pragma once

#include "families/sm120_tiled/kernels.h"
#include "families/sm120_tiled/operands.cuh"
#include "families/sm120_tiled/output.cuh"

namespace anyfp4::core::sm120_tiled {

template <int kIndex>
struct ConfigOf {
  static constexpr jobs::Design kDesign = design_of(kKernels[kIndex]);
  static constexpr int kBlock = block_of(kDesign.kernel.input);

  struct alignas(16) Scratch {
    uint8_t sheets[kDesign.kernel.warps()][Sheets<kBlock>::kBytes];
  };

  // See halved_scales().
  __device__ static float sums_factor(ScaleCode /*code*/) {
    return kDesign.kernel.input == InputFormat::kNvfp4 ? 2 : 1;
  }
};

template <int kIndex>
class Consumer {
  using Memory = jobs::Shared<ConfigOf<kIndex>>;
  using Own = Part<ConfigOf<kIndex>>;
  using Sums = typename Own::Sums;
  static constexpr InputFormat kInput = kKernels[kIndex].input;
  static constexpr int kRecordBytes = Memory::kDesign.records().bytes();
  static constexpr int kRecordCodeBytes = Memory::kDesign.records().code_bytes();

 public:
  using Config = ConfigOf<kIndex>;
  using Quantizer = jobs::RecordWriter<kInput, Layout::kTiled>;

  __device__ static void prepare(Memory& /*shared*/, const jobs::Params& /*params*/,
                                 int /*thread*/) {}

  __device__ Consumer(const jobs::Params& params, const Memory& shared, int warp)
      : params_(params),
        warp_(warp),
        sheets_(ptx::shared_address(shared.rest.scratch.sheets)),
        weights_(ptx::shared_address(shared.weights)),
        ring_(shared.stage_ring()),
        codes_(ptx::opaque(ptx::shared_address(shared.inputs[0][0][threadIdx.x % 8]) +
                           threadIdx.x / 8 * 16)),
        scales_(ptx::opaque(
            ptx::shared_address(shared.inputs[0][0][threadIdx.x % 4 * 8 + threadIdx.x / 4]) +
            kRecordCodeBytes)) {}

  __device__ __forceinline__ bool run(const jobs::Job<Config>& job, int tokens) {
    // Read together, these cost one wait.
    const int steps = jobs::uniform(job.steps);
    const int first_row = jobs::uniform(job.first_row);
    const jobs::JobGemm& gemm = job.gemm(params_);
    const Own part(jobs::uniform(job.slabs), tokens, warp_);
    if (part.empty()) return false;

    const uint32_t weights = jobs::uniform(part.first_strip * Memory::kStripBytes);
    const uint32_t inputs = jobs::uniform(part.first_token * kRecordBytes);
    Sums sums;
    with_constant<1, Own::kEights, 1>(ceil_div(part.tokens, 8), [&]<int kEights>() {
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
#pragma unroll
        for (auto& strip : sums[eight]) strip[0] = strip[1] = strip[2] = strip[3] = 0;
      }
      // Kept whole, these offsets stay in uniform registers, which a load adds for free.
      jobs::for_each_stage<Config>(ring_, steps, [&](uint32_t stage) {
        add_stage<kEights>(
            ptx::opaque(weights + stage * uint32_t{sizeof(typename Memory::Weights)}),
            ptx::opaque(inputs + stage * uint32_t{sizeof(typename Memory::Inputs)}), sums);
      });
    });
    Output<Config>(params_, gemm, job, first_row, part, sums, {sheets_, warp_}).finish();
    return true;
  }

  __device__ auto& ring() { return ring_; }

 private:
  template <int kEights>
  __device__ __forceinline__ void add_stage(uint32_t weights, uint32_t inputs, Sums& sums) const {
    Operand a[kStrips][2];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) weights_.read(weights + s * Memory::kStripBytes, a[s]);
#pragma unroll
    for (int first = 0; first < kEights; first += 4) {
      const auto b_scales =
          ptx::load_input_scales<uint64_t>(scales_ + inputs + 8 * first * kRecordBytes);
      add_eight<0>(inputs, first, a, b_scales, sums);
      if (first + 1 < kEights) add_eight<1>(inputs, first + 1, a, b_scales, sums);
      // Otherwise ptxas starts nearly all of a stage's loads at once, and spills to make room.
      if (first == 4 && kEights > 8) __syncwarp();
      if (first + 2 < kEights) add_eight<2>(inputs, first + 2, a, b_scales, sums);
      if (first + 3 < kEights) add_eight<3>(inputs, first + 3, a, b_scales, sums);
    }
  }

  // Lane t of a quad has the scales of the t-th eight of 32 tokens.
  template <int kLane>
  __device__ __forceinline__ void add_eight(uint32_t inputs, int eight,
                                            const Operand (&a)[kStrips][2], uint64_t b_scales,
                                            Sums& sums) const {
    uint32_t b[4];
    ptx::load_matrices(b, codes_ + inputs + 8 * eight * kRecordBytes);
    const auto add = [&]<int kMma>() {
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        ptx::scaled_mma<kInput, kMma, kLane>(sums[eight][s], a[s][kMma].codes, a[s][kMma].scales,
                                             b[2 * kMma], b[2 * kMma + 1], b_scales >> 32 * kMma);
      }
    };
    add.template operator()<0>();
    add.template operator()<1>();
  }

  const jobs::Params& params_;
  const int warp_;
  const uint32_t sheets_;
  const Operands<kInput> weights_;
  Ring<Memory::kStages> ring_;
  const uint32_t codes_;  // of x, like the next
  const uint32_t scales_;
};

}  // namespace anyfp4::core::sm120_tiled
