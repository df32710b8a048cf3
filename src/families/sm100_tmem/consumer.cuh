// A consumer warpgroup's way through the ring. It has half of tensor memory: its sums, and two
// buffers of operands. Its warps fill one while the MMAs of the step before read the other.
#pragma once

#include "cuda/jobs/output.cuh"
#include "families/sm100_tmem/kernels.h"
#include "families/sm100_tmem/operands.cuh"

namespace anyfp4::core::sm100_tmem {

template <int kScaleBlock, int kIndex>
struct ConfigOf {
  // In a twin every lane reads x.
  static constexpr jobs::Design kDesign = [] {
    jobs::Design design = design_of(kKernels[kIndex]);
    design.releasing_lanes = ceil_div(ptx::kMmaThreads, 4);
    return design;
  }();
  static constexpr int kBlock = kScaleBlock;

  struct Scratch {
    uint64_t barriers[2][Ring<2>::kBytes / 8];  // of each warpgroup's buffers
    uint32_t tensor_memory;
  };

  __device__ static float sums_factor(ScaleCode code) {
    if (!kDesign.kernel.quantizes()) return core::sums_factor(code);
    return kDesign.kernel.input == InputFormat::kMxfp8 ? 64 : 1;  // See as_fp8().
  }
};

template <typename T, int kBlock, int kIndex>
class Consumer {
 public:
  using Config = ConfigOf<kBlock, kIndex>;

 private:
  using Memory = jobs::Shared<Config>;
  static constexpr Kernel kKernel = kKernels[kIndex];
  static constexpr int kOperandColumns = operand_columns(kKernel);
  static constexpr int kOwnColumns = tensor_core::kColumns / Memory::kWarpgroups;
  static_assert(kKernel.tokens + 2 * kOperandColumns <= kOwnColumns);
  using Strip =
      std::conditional_t<kKernel.quantizes(), ScaledStrip<Config>, DecodedStrip<T, Config>>;
  using Output = jobs::Output<T, Config>;
  using Sums = typename Output::Sums;

 public:
  using Quantizer = jobs::RecordWriter<kKernel.input, Config::kDesign.layout>;

  __device__ static void prepare(Memory& shared, const jobs::Params& /*params*/, int thread) {
    typename Config::Scratch& scratch = shared.rest.scratch;
    if (thread < 32) ptx::allocate_tensor_memory(&scratch.tensor_memory);
    if (thread == 32) {
      for (auto& own : scratch.barriers) {
        Ring<2>(ptx::shared_address(own)).init(1, ptx::kMmaThreads);
      }
      ptx::fence_async_proxy();
    }
    ptx::fence_tensor_memory_before();
  }

  __device__ Consumer(const jobs::Params& params, const Memory& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        ring_(shared.stage_ring()),
        buffers_(ptx::shared_address(shared.rest.scratch.barriers[warp / 4])),
        output_(params, shared, warp) {
    ptx::fence_tensor_memory_after();
    sums_ = jobs::uniform(shared.rest.scratch.tensor_memory) + warp / 4 * kOwnColumns;
  }

  __device__ ~Consumer() {
    ptx::fence_tensor_memory_before();
    Memory::sync_consumers();
    ptx::fence_tensor_memory_after();
    if (warp_ == 0) ptx::free_tensor_memory(sums_);
  }

  // A second strip that the job lacks gives junk, which nothing stores.
  __device__ __forceinline__ bool run(const jobs::Job<Config>& job, int tokens) {
    if (!output_.has_slab(job)) return false;
    const Packed& weights = job.gemm(params_).step.weights;
    Strip strips[2] = {{shared_, weights, warp_, 0}, {shared_, weights, warp_, 1}};
    const uint32_t instruction =
        tensor_core::instruction_for(kKernel.input, kIsBf16<T> ? Dtype::kBf16 : Dtype::kFp16,
                                     round_up(tokens, Config::kDesign.token_multiple));
    const int steps = jobs::uniform(job.steps);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring_.advance(), buffers_.advance()) {
      ring_.wait_until_full();
      fill_buffer(strips);
      issue(instruction, step > 0);
      if (step == steps - 1) buffers_.wait_until_released();
    }
    ptx::fence_tensor_memory_after();
    Sums sums;
    load_strip(0, tokens, sums);
    output_.finish(job, tokens, sums, [&] { load_strip(1, tokens, sums); });
    return true;
  }

  __device__ auto& ring() { return ring_; }

 private:
  __device__ uint32_t buffer() const {
    return sums_ + kKernel.tokens + buffers_.stage() * kOperandColumns;
  }

  __device__ uint32_t lanes_of(int strip) const {
    return tensor_core::address_of(warp_ % 4 * 32 + strip * kStripRows, 0);
  }

  // The barrier also keeps a job's first MMA from the sums until all warps have read the last
  // job's.
  __device__ __forceinline__ void fill_buffer(Strip (&strips)[2]) {
    StripCells<Config> cells[2];
#pragma unroll
    for (int s = 0; s < 2; ++s) strips[s].read(ring_.stage(), cells[s]);
    buffers_.wait_until_empty();
    __syncwarp();
    ptx::fence_tensor_memory_after();
#pragma unroll
    for (int s = 0; s < 2; ++s) {
#pragma unroll
      for (int run = 0; run < kOperandColumns / 16; ++run) {
        ptx::store_cells(buffer() + lanes_of(s) + 16 * run, cells[s][run]);
      }
    }
    ptx::wait_for_stored_cells();
    ptx::fence_tensor_memory_before();
    ptx::sync_warpgroup(warp_ / 4);
  }

  // The MMAs release the stage in the place of any warp that issues them.
  __device__ __forceinline__ void issue(uint32_t instruction, bool add) const {
    if (32 * (warp_ % 4) >= ptx::kMmaThreads && ptx::elect()) ptx::arrive(ring_.empty(), 1);
    if (ptx::issues_mmas(warp_)) {
      ptx::fence_tensor_memory_after();
      ptx::fence_async_proxy();  // cp.async wrote x.
      const uint32_t x = ptx::operand_address(ptx::shared_address(shared_.inputs[ring_.stage()]));
#pragma unroll
      for (int mma = 0; mma < 4; ++mma) {
        const uint32_t scales = buffer() + mma * tensor_core::kScaleColumns;
        ptx::tensor_mma<kKernel.input, T>(sums_, buffer() + mma * tensor_core::kWeightColumns,
                                          scales + kWeightScales, x + 2 * mma,
                                          scales + kInputScales, instruction, add || mma > 0);
      }
      ptx::arrive_after_mmas(ring_.empty());
      // A job waits for this one, so with it last, no arrival outlives the block.
      ptx::arrive_after_mmas(buffers_.empty());
    }
    __syncwarp();
  }

  __device__ __forceinline__ void load_strip(int strip, int tokens, Sums& sums) const {
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kKernel.tokens; first += 16) {
      if (first % 64 == 0 && first >= tokens) break;
      ptx::load_cells(sums[first / 8], sums[first / 8 + 1], sums_ + lanes_of(strip) + first);
    }
    ptx::wait_for_loaded_cells();
    ptx::pin(sums);
  }

  const jobs::Params& params_;
  const Memory& shared_;
  const int warp_;
  Ring<Memory::kStages> ring_;
  Ring<2> buffers_;  // Only their "empty" barriers are used.
  Output output_;
  uint32_t sums_;
};

}  // namespace anyfp4::core::sm100_tmem
