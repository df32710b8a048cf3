// Hopper's kernel for an MoE's GEMMs: warp-specialized and persistent.
//
// As in hopper_linear/gemm.cuh, weights are wgmma's A operand and the tokens are its N, and each
// consumer warpgroup owns 64 rows. But an expert's count of tokens is known only on the device, so:
//   - a job's MMAs are only as wide as its tokens need;
//   - jobs differ in length, and blocks take them by ticket;
//   - one launch can run both GEMMs, so that the second fills the first one's last wave.
// The next job's stages are loaded during an epilogue, and a warpgroup that is done starts on them.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "families/hopper_experts/head_start.cuh"
#include "families/hopper_experts/loader.cuh"
#include "families/hopper_experts/main_loop.cuh"
#include "families/hopper_experts/output.cuh"
#include "families/hopper_experts/quantize.cuh"
#include "families/hopper_experts/scheduler.cuh"

namespace anyfp4::core::hopper_experts {

// The warps take the job's rows in turn.
template <typename In, int kBlock, int kIndex>
__device__ __forceinline__ void quantize(const Params& params, const Shared<kBlock, kIndex>& shared,
                                         const Job<kIndex>& job, int warp,
                                         MainLoop<In, kBlock, kIndex>& loop) {
  const Quantizing& step = params.quantizing;
  const uint32_t zeros = ptx::shared_address(&shared.rest.zeros);
  const int batch = pieces_to_a_batch(step.row_bytes);
  int in_stage = warp;
  int row = uniform(job.first) + warp;
  const int end = uniform(job.first + job.tokens);
  loop.for_each_stage(uniform(job.steps), [&](uint32_t stage) {
    constexpr int kWarps = kKernels[kIndex].warps();
#pragma unroll 1
    for (; in_stage < step.stage_rows && row < end; in_stage += kWarps, row += kWarps) {
      const uint32_t from = shared.rows_to_quantize(stage) + in_stage * step.row_bytes;
      with_constant<2, 3, 1>(batch, [&]<int kBatch>() {
        if (params.gemms[0].dtype == Dtype::kBf16) {
          quantize_row<Bf16, kBlock, kBatch>(step, row, from, zeros);
        } else {
          quantize_row<Fp16, kBlock, kBatch>(step, row, from, zeros);
        }
      });
    }
    in_stage -= step.stage_rows;
  });
}

template <typename In, int kBlock, int kIndex>
__device__ __forceinline__ void consume(const Params& params, Shared<kBlock, kIndex>& shared,
                                        int warp) {
  MainLoop<In, kBlock, kIndex> loop(shared, warp, params.gemms[0].step.weights.scale_code);
  Output<In, kBlock, kIndex> output(shared, warp);
  for (auto jobs = shared.job_ring();; jobs.advance()) {
    jobs.wait_until_full();
    const Job<kIndex>& job = shared.rest.jobs[jobs.stage()];
    const int tokens = uniform(job.tokens);
    if (tokens == 0) return;
    if (job.quantizes()) {
      quantize(params, shared, job, warp, loop);
    } else if (warp / 4 < uniform(job.warpgroups)) {
      float sums[kKernels[kIndex].tokens / 8][4];
      loop.multiply(uniform(job.steps), tokens, sums);
      output.finish(job.gemm(params), job, tokens, sums);
    } else {
      loop.skip(uniform(job.steps));
    }
    __syncwarp();  // The first lane vouches for all of the warp's stores.
    if (threadIdx.x == 0) ptx::arrive(jobs.empty(), 1);
  }
}

// Blocks are (32, warps): the consumers, three loaders and the scheduler.
template <typename In, int kBlock, int kIndex>
__global__ void __launch_bounds__(kKernels[kIndex].warps() * 32 + 128, 1)
    kernel(const __grid_constant__ Params params) {
  using Memory = Shared<kBlock, kIndex>;
  static constexpr Kernel kKernel = kKernels[kIndex];
  // A loader holds an address for every 12 tokens.
  constexpr int kProducerRegisters = kKernel.tokens > 192 ? 88 : 56;
  constexpr int kConsumerRegisters =
      (kKernel.registers * (Memory::kWarpgroups + 1) - kProducerRegisters) / Memory::kWarpgroups /
      8 * 8;
  static_assert(sizeof(Memory) <= kLargeSharedBytes);
  extern __shared__ __align__(1024) uint8_t bytes[];
  auto& shared = *reinterpret_cast<Memory*>(bytes);

  const int warp = uniform(threadIdx.y);
  const int thread = threadIdx.x + 32 * warp;
  if (thread == 32 * kKernel.warps()) {
    ptx::prefetch_map(&params.gemms[0].weights[0]);
    shared.stage_ring().init(kLoaderThreads + 1, kKernel.warps());  // One is for the weights.
    shared.job_ring().init(2 * 32, kKernel.warps());  // A lane's stores, and its copies.
    ptx::fence_async_proxy();
    shared.rest.zeros = {};
  }
  if (kKernel.is_fp8() && thread < 256) {
    shared.rest.table[thread] = fp8_magnitudes(params.gemms[0].step.weights.scale_code, thread);
  }
  if (thread < 32) shared.rest.busy_experts[thread] = 0;
  __syncthreads();
  if (params.head_bytes > 0) prefetch_first_job(params, shared.rest.busy_experts, thread);
  ptx::follow_previous_kernel();

  if (const int producer = warp - kKernel.warps(); producer >= 0) {
    ptx::give_up_registers<kProducerRegisters>();
    if (producer < kLoaderThreads / 32) {
      Loader<kBlock, kIndex>(params, shared, producer).run();
    } else {
      Scheduler<kBlock, kIndex>(params, shared).run();
    }
  } else {
    ptx::take_registers<kConsumerRegisters>();
    consume<In, kBlock, kIndex>(params, shared, warp);
  }
}

}  // namespace anyfp4::core::hopper_experts
