// Groups an MoE's slots by expert and cuts each group into token tiles: a counting sort in one
// block. One launch is what a small batch wants, and beside a large batch's GEMMs it is still
// short. The order within an expert varies from run to run, and no result depends on it.

#include "cuda/images.h"
#include "cuda/ptx/grid.cuh"

namespace anyfp4::core {
namespace {

// Layers with more experts count in the workspace.
constexpr int kSharedCounters = 2048;

struct Counts {
  int slots;
  int tiles;

  __device__ Counts operator+(Counts other) const {
    return {slots + other.slots, tiles + other.tiles};
  }
};

__device__ Counts warp_prefix_sum(Counts own) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Counts below{__shfl_up_sync(~0U, own.slots, distance),
                       __shfl_up_sync(~0U, own.tiles, distance)};
    if (threadIdx.x % 32 >= distance) own = own + below;
  }
  return own;
}

// The sum over this thread and those before it, and over the whole block.
__device__ Counts block_prefix_sum(Counts own, Counts& total) {
  __shared__ Counts warp_totals[32];
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const Counts in_warp = warp_prefix_sum(own);
  if (lane == 31) warp_totals[warp] = in_warp;
  __syncthreads();
  const Counts of_warp = lane < blockDim.x / 32 ? warp_totals[lane] : Counts{};
  total = {__reduce_add_sync(~0U, of_warp.slots), __reduce_add_sync(~0U, of_warp.tiles)};
  const Counts before{__reduce_add_sync(~0U, lane < warp ? of_warp.slots : 0),
                      __reduce_add_sync(~0U, lane < warp ? of_warp.tiles : 0)};
  __syncthreads();  // The next call overwrites warp_totals.
  return before + in_warp;
}

// Calls visit(slot, expert) for this thread's filled slots, with several loads in flight.
template <typename Visitor>
__device__ void for_each_slot(const SortStep& step, Visitor visit) {
  constexpr int kBatch = 8;
  for (int first = threadIdx.x; first < step.schedule.slots; first += kBatch * blockDim.x) {
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = first + i * blockDim.x;
      experts[i] = slot < step.schedule.slots ? step.routing.expert_of(slot) : -1;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (experts[i] >= 0) visit(first + i * blockDim.x, experts[i]);
    }
  }
}

__device__ __forceinline__ void sort_with(const SortStep& step, int* counters) {
  const Schedule& schedule = step.schedule;
  const int experts = step.routing.experts;
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) counters[expert] = 0;
  __syncthreads();
  for_each_slot(step, [&](int, int expert) { atomicAdd(&counters[expert], 1); });
  __syncthreads();

  // Each counter becomes its expert's first position.
  Counts done{};
  for (int first = 0; first < experts; first += blockDim.x) {
    const int expert = first + threadIdx.x;
    const int count = expert < experts ? counters[expert] : 0;
    const Counts own{count, ceil_div(count, schedule.tile_tokens)};
    Counts total;
    const Counts end = done + block_prefix_sum(own, total);
    done = done + total;
    if (expert < experts) counters[expert] = end.slots - count;
    for (int i = 0; i < own.tiles; ++i) {
      const int offset = i * schedule.tile_tokens;
      schedule.tiles[end.tiles - own.tiles + i] = {expert, end.slots - count + offset,
                                                   min(schedule.tile_tokens, count - offset)};
    }
  }
  for (int tile = done.tiles + threadIdx.x; tile < schedule.tile_count; tile += blockDim.x) {
    schedule.tiles[tile] = {};
  }
  __syncthreads();
  for_each_slot(step, [&](int slot, int expert) {
    schedule.sorted_slots[atomicAdd(&counters[expert], 1)] = slot;
  });
}

__global__ void __launch_bounds__(kSortThreads) sort(const __grid_constant__ SortStep step) {
  __shared__ int counters[kSharedCounters];
  ptx::follow_previous_kernel();
  // Two calls, so that the usual one is compiled with shared-memory atomics.
  if (step.routing.experts <= kSharedCounters) {
    sort_with(step, counters);
  } else {
    sort_with(step, step.counters);
  }
}

}  // namespace

const void* sort_entry() { return reinterpret_cast<const void*>(sort); }

}  // namespace anyfp4::core
