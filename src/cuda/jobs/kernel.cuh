// The persistent, warp-specialized kernel, which a family fits with its GPU's MMAs.
//
// Weights are the MMA's A operand and the tokens are its N. A *slab* is 64 rows. An expert's count
// of tokens is known only on the device, so:
//   - a job's MMAs are only as wide as its tokens need;
//   - jobs differ in length, and blocks take them by ticket;
//   - one launch can run both GEMMs, so that the second fills the first one's last wave.
// The next job's stages are loaded during an epilogue, and a warp that is done starts on them.
//
// A family's `Consumer` is a warp's way through the ring, and has:
//   Config     see shared.cuh
//   Quantizer  run(), for a warp's part in a job between the GEMMs
//   prepare()  for the whole block, before its first barrier
//   ring()     its place there
//   run()      multiplies and stores its part of a job, or returns false if it has none
#pragma once

#include "cuda/jobs/head_start.cuh"
#include "cuda/jobs/loader.cuh"
#include "cuda/jobs/scheduler.cuh"
#include "cuda/ptx/grid.cuh"

namespace anyfp4::core::jobs {

template <typename Consumer, typename Config>
__device__ __forceinline__ void consume(const Params& params, Shared<Config>& shared, int warp) {
  Consumer consumer(params, shared, warp);
  for (auto jobs = shared.job_ring();; jobs.advance()) {
    jobs.wait_until_full();
    const Job<Config>& job = shared.rest.jobs[jobs.stage()];
    const int tokens = uniform(job.tokens);
    if (tokens == 0) return;
    if (job.quantizes()) {
      if constexpr (Config::kDesign.scales_rows()) {
        Consumer::Quantizer::run(params, shared, job, warp, consumer.ring());
      }
    } else if (!consumer.run(job, tokens)) {
      // If a warp with no part ran ahead, it would take a barrier's old phase for a new one.
      for_each_stage<Config>(consumer.ring(), ceil_div(uniform(job.steps), Shared<Config>::kSteps),
                             [](uint32_t /*stage*/) {});
    }
    __syncwarp();  // Any lane then vouches for all of the warp's stores.
    if (threadIdx.x < Config::kDesign.releasing_lanes) ptx::arrive(jobs.empty(), 1);
  }
}

// Blocks are (32, warps): the consumers, three loaders and the scheduler.
template <typename Consumer>
__global__ void __launch_bounds__(Consumer::Config::kDesign.kernel.warps() * 32 + 128, 1)
    kernel(const __grid_constant__ Params params) {
  using Config = typename Consumer::Config;
  using Memory = Shared<Config>;
  static constexpr Kernel kKernel = Memory::kKernel;
  // A loader holds an address for every 12 tokens.
  constexpr int kProducerRegisters = kKernel.tokens > 192 ? 88 : 56;
  constexpr int kConsumerRegisters =
      (kKernel.registers * (Memory::kWarpgroups + 1) - kProducerRegisters) / Memory::kWarpgroups /
      8 * 8;
  static_assert(sizeof(Memory) <= Config::kDesign.shared_bytes);
  extern __shared__ __align__(1024) uint8_t bytes[];
  auto& shared = *reinterpret_cast<Memory*>(bytes);

  const int warp = uniform(threadIdx.y);
  const int thread = threadIdx.x + 32 * warp;
  if (thread == 32 * kKernel.warps()) {
    ptx::prefetch_map(&params.gemms[0].weights[0]);
    constexpr int kReleases = kKernel.warps() * Config::kDesign.releasing_lanes;
    shared.stage_ring().init(kLoaderThreads + 1, kReleases);  // One is for the weights.
    shared.job_ring().init(2 * 32, kReleases);                // A lane's stores, and its copies.
    ptx::fence_async_proxy();
    shared.rest.zeros = {};
  }
  Consumer::prepare(shared, params, thread);
  if (thread < 32) shared.rest.busy_experts[thread] = 0;
  __syncthreads();
  guess_first_job(params, shared.rest.busy_experts, thread);
  ptx::follow_previous_kernel();
  if (warp == 0) read_first_job(params);

  if (const int producer = warp - kKernel.warps(); producer >= 0) {
    ptx::give_up_registers<kProducerRegisters>();
    if (producer < kLoaderThreads / 32) {
      Loader<Config>(params, shared, producer).run();
    } else {
      Scheduler<Config>(params, shared).run();
    }
  } else {
    ptx::take_registers<kConsumerRegisters>();
    consume<Consumer>(params, shared, warp);
  }
}

}  // namespace anyfp4::core::jobs
