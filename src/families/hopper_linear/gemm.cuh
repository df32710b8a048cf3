// Hopper's GEMM for BF16, FP16 and FP8 activations: warp-specialized and persistent.
//
// Weights are wgmma's A operand, decoded in registers, and the tokens are its N. Each consumer
// warpgroup owns 64 rows and all of the tile's tokens. The warpgroups meet only at the ring's
// barriers: each finishes its own rows, while the producers are already loading the next tile.
//
// For small layers, the warpgroups of a block can instead share 64 rows and take turns at the
// stages, and the blocks of a cluster can share out K. For large ones, a cluster is a pair of
// blocks that share x.
#pragma once

#include "families/hopper_linear/lean_loop.cuh"
#include "families/hopper_linear/main_loop.cuh"
#include "families/hopper_linear/output.cuh"
#include "families/hopper_linear/producer.cuh"
#include "families/hopper_linear/split.cuh"

namespace anyfp4::core::hopper_linear {

template <typename T, int kBlock, int kIndex>
__device__ __forceinline__ void consume(const Params& params, uint8_t* shared_memory, int warp) {
  static constexpr Kernel kKernel = kKernels[kIndex];
  constexpr WgmmaLayout kLayout(kKernel);
  constexpr int kTokens = kKernel.tokens;
  constexpr int kTeams = kKernel.row_warps / 4;
  constexpr int kTurns = kKernel.k_warps;
  static_assert(kTeams == 1 || kTurns == 1);
  constexpr bool kLean = is_lean(kKernel);
  static_assert(kLean || kLayout.inputs + kTeams * kTurns * kInboxBytes<kTokens> <= kLayout.table);

  const uint32_t shared = ptx::shared_address(shared_memory);
  const int team_index = kTeams > 1 ? warp / 4 : 0;
  const int turn = kTurns > 1 ? warp / 4 : 0;
  using Loop = std::conditional_t<kLean, LeanLoop<T, kBlock, kIndex>, MainLoop<T, kBlock, kIndex>>;
  Loop loop(params, shared, warp % 4 + 4 * team_index, turn);
  Team team(kWarpgroupRows, 128, shared_memory + team_index * kLayout.team_bytes,
            kLayout.header_bytes);
  team.thread = threadIdx.x + 32 * (warp % 4);
  const int steps =
      kLean ? params.steps : StepRange<kLayout.stage_steps>(params).template count<kTurns>(turn);
  const uint32_t inbox = shared + kLayout.inputs + 16 * team.thread;
  // Otherwise the compiler keeps all that follows from a thread's number through the main loop.
  const auto forget_addresses = [&] {
    if constexpr (kLean) team.thread = ptx::opaque(threadIdx.x) + 32 * (warp % 4);
  };

  for_each_tile<kIndex>(params, [&](const Task& task) {
    // Narrow tiles come last, so a warpgroup that sits one out is done with the ring. The first
    // releases the stages in its place.
    if (team_index >= task.warpgroups) return;
    const int arrivals = team_index == 0 ? 1 + kTeams - task.warpgroups : 1;
    team.tile = own_share<kTokens>(params, task.tile);
    team.first_row = task.first_row + team_index * kWarpgroupRows;
    forget_addresses();
    const HeaderPart<kIndex> header(params, team);
    float sums[kTokens / 8][4] = {};
    if (kTurns == 1 || steps > 0) loop.multiply(steps, task.tile.count, arrivals, sums);
    forget_addresses();
    if constexpr (kTurns > 1) {
      add_across_block<kTokens, kTurns>(sums, inbox, turn);
      if (turn > 0) return;
    }
    if (!kLean && params.split_bits > 0) {
      const uint32_t barrier =
          shared + kLayout.barriers + Ring<kLayout.stages>::kBytes + 8 * team_index;
      if (swaps_halves<kIndex>(params)) {
        swap_halves<kTokens>(sums, ptx::shared_address(team.storage) + 16 * team.thread, barrier);
      } else {
        add_across_cluster<kIndex>(params, sums, inbox + team_index * kInboxBytes<kTokens>,
                                   barrier);
      }
      if (team.tile.count <= 0) return;
    }
    finish_tile<T, kLayout.slice_tokens, kLayout.output_boxes>(params, team, team_index, header,
                                                               sums);
  });
  if (stores_by_tma(kTokens) && team.thread == 0) ptx::wait_for_stores();
}

// The ring's barriers, and after them one for each warpgroup's inbox.
template <int kIndex>
__device__ inline void init_barriers(const Params& params, uint32_t barriers) {
  static constexpr Kernel kKernel = kKernels[kIndex];
  const Ring<WgmmaLayout(kKernel).stages> ring(barriers);
  static_assert(ring.kBytes + 8 * kKernel.row_warps / 4 <= WgmmaLayout::kBarrierBytes);
  ring.init(producer_arrivals(params), (is_paired<kIndex>(params) ? 2 : 1) * kKernel.row_warps);
  if (params.split_bits > 0) {
    for (int warpgroup = 0; warpgroup < kKernel.row_warps / 4; ++warpgroup) {
      constexpr int kBytes = kInboxBytes<kKernel.tokens>;
      const uint32_t barrier = barriers + ring.kBytes + 8 * warpgroup;
      ptx::init_barrier(barrier, 1);
      ptx::arrive_expecting(barrier, kBytes - (kBytes >> params.split_bits));
    }
  }
  ptx::publish_barriers();
  ptx::fence_async_proxy();
}

__device__ inline void prefetch_maps(const Params& params, int tile_tokens) {
  ptx::prefetch_map(&params.weights[0]);
  if (!params.ragged && params.tokens >= tile_tokens) ptx::prefetch_map(&params.x[0]);
  if (!params.ragged && params.tokens % tile_tokens != 0) ptx::prefetch_map(&params.x[1]);
  if (stores_by_tma(tile_tokens) && params.in_boxes) ptx::prefetch_map(&params.out);
}

// Blocks start as the kernel before leaves their SMs, the first about a microsecond ahead of the
// last, and take most of another to reach their loads. So the first few send for everyone's first
// weights at once. A warp's lanes take turns at that, so the runs are spread over the warps.
__device__ inline void prefetch_head_start(const HeadStart& start, int warp, int warps) {
  const uint32_t run = blockIdx.x + kPrefetchingBlocks * (warp + warps * threadIdx.x);
  if (blockIdx.x >= kPrefetchingBlocks || run >= start.runs) return;
  ptx::prefetch_bytes(start.weights + uint64_t{run} * start.stride / 16 * 16, 128 * start.lines);
}

// Blocks are (32, warps), the consumers first.
template <typename T, int kBlock, int kIndex>
__global__ void __launch_bounds__(kKernels[kIndex].warps() * 32 + kProducerThreads,
                                  blocks_to_an_sm(kKernels[kIndex]))
    gemm(const __grid_constant__ Params params) {
  static constexpr Kernel kKernel = kKernels[kIndex];
  constexpr WgmmaLayout kLayout(kKernel);
  static_assert(kLayout.bytes <= most_shared_bytes(kKernel));
  constexpr int kWarpgroups = kKernel.warps() / 4;
  // The producers hold an address for every 16 tokens, and the consumers get what is left. Beside
  // a lean tile they work out each in turn.
  constexpr int kProducerRegisters = blocks_to_an_sm(kKernel) > 1 || is_lean(kKernel) ? 32
                                     : kWarpgroups == 2                               ? 88
                                     : kWarpgroups == 3                               ? 56
                                                                                      : 32;
  constexpr int kConsumerRegisters =
      (kKernel.registers * (kWarpgroups + 1) - kProducerRegisters) / kWarpgroups / 8 * 8;
  extern __shared__ __align__(1024) uint8_t shared[];

  const Gemm& gemm = params.gemm;
  const int warp = __shfl_sync(~0U, threadIdx.y, 0);
  const int thread = threadIdx.x + 32 * warp;
  if (warp >= kKernel.warps()) {
    // Unless x is ragged, the last two producer warps have time for this.
    if (thread == 32 * kKernel.warps() + 64) {
      init_barriers<kIndex>(params, ptx::shared_address(shared) + kLayout.barriers);
    } else if (thread == 32 * kKernel.warps() + 96) {
      prefetch_maps(params, kKernel.tokens);
    }
    __syncwarp();
    ptx::give_up_registers<kProducerRegisters>();
    Producer<kBlock, kIndex>(params, ptx::shared_address(shared)).run(warp - kKernel.warps());
    if constexpr (can_quantize(kKernel)) {
      const int spare = warp - (kKernel.warps() + 4 - kQuantizingWarps);
      if (spare >= 0 && params.later.first < params.tokens) {
        quantize_later_rows<T, kBlock>(
            params, Fp8Groups(shared + kLayout.groups + spare * kFp8GroupsBytes));
      }
    }
  } else {
    prefetch_head_start(params.head_start, warp, kKernel.warps());
    __syncwarp();
    wait_for_barriers<kIndex>(params);
    if constexpr (kKernel.is_fp8()) {
      // The first loads needn't wait for this.
      if (thread < 256) {
        reinterpret_cast<uint2*>(shared + kLayout.table)[thread] =
            fp8_magnitudes(gemm.weights.scale_code, thread);
      }
      ptx::sync_warpgroups<kWarpgroups>();
    }
    ptx::take_registers<kConsumerRegisters>();
    consume<T, kBlock, kIndex>(params, shared, warp);
  }
}

}  // namespace anyfp4::core::hopper_linear
