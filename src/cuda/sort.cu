// Groups an MoE's slots by expert and cuts each group into token tiles: a counting sort. Each block
// takes a run of slots. Where there are several blocks, a launch of its own counts them first, so
// that no block waits for another. The order within an expert varies from run to run, and no result
// depends on it.

#include "cuda/entry_points.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/stages/params.cuh"

namespace anyfp4::core {
namespace {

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

// Calls visit(slot, expert) for this thread's slots, with several loads in flight.
template <typename Visitor>
__device__ void for_each_slot(const SortStep& step, Visitor visit) {
  constexpr int kBatch = 4;
  const int run = ceil_div(step.schedule.slots, static_cast<int>(gridDim.x));
  const int end = min(run * (blockIdx.x + 1), step.schedule.slots);
  for (int first = run * blockIdx.x + threadIdx.x; first < end; first += kBatch * blockDim.x) {
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      experts[i] = step.routing.expert_of(min(first + i * blockDim.x, end - 1));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * blockDim.x < end) visit(first + i * blockDim.x, experts[i]);
    }
  }
}

__device__ __forceinline__ void count_own(const SortStep& step, int* counters) {
  for (int expert = threadIdx.x; expert < step.routing.experts; expert += blockDim.x) {
    counters[expert] = 0;
  }
  __syncthreads();
  for_each_slot(step, [&](int, int expert) {
    if (expert >= 0) atomicAdd(&counters[expert], 1);
  });
  __syncthreads();
}

__global__ void __launch_bounds__(kSortThreads) count(const __grid_constant__ SortStep step) {
  __shared__ int counters[kMostSharedCounters];
  fetch_params(step);
  ptx::follow_previous_kernel();
  count_own(step, counters);
  for (int expert = threadIdx.x; expert < step.routing.experts; expert += blockDim.x) {
    step.counters[blockIdx.x * step.routing.experts + expert] = counters[expert];
  }
}

// For `threads` threads together. The tiles that no expert needs are left empty.
__device__ void end_tiles(const Schedule& schedule, Counts used, int thread, int threads) {
  if (thread == 0) *schedule.tally = {used.tiles, used.slots};
#pragma unroll 1
  for (int tile = used.tiles + thread; tile < schedule.tile_count; tile += threads) {
    schedule.tiles[tile] = {};
  }
}

__device__ __forceinline__ void sort_with(const SortStep& step, int* counters) {
  const Schedule& schedule = step.schedule;
  const int experts = step.routing.experts;
  if (gridDim.x == 1) count_own(step, counters);

  // Each counter becomes the first of this block's rows for its expert.
  Counts done{};
  for (int first = 0; first < experts; first += blockDim.x) {
    const int expert = first + threadIdx.x;
    int rows = 0;
    int of_earlier_blocks = 0;
    if (expert < experts && gridDim.x == 1) {
      rows = counters[expert];
    } else if (expert < experts) {
#pragma unroll 16
      for (int block = 0; block < gridDim.x; ++block) {
        if (block == blockIdx.x) of_earlier_blocks = rows;
        rows += step.counters[block * experts + expert];
      }
    }
    const Counts own{rows, schedule.tiles_for(rows)};
    Counts total;
    const Counts end = done + block_prefix_sum(own, total);
    done = done + total;
    if (expert < experts) counters[expert] = end.slots - rows + of_earlier_blocks;
    if (expert % gridDim.x == blockIdx.x) {
      schedule.cut({expert, end.slots - rows, rows}, schedule.tiles + end.tiles - own.tiles);
    }
  }
  end_tiles(schedule, done, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
  __syncthreads();
  for_each_slot(step, [&](int slot, int expert) {
    const int row = expert >= 0 ? atomicAdd(&counters[expert], 1) : -1;
    schedule.row_of_slot[slot] = row;
    if (row >= 0) schedule.slot_of_row[row] = slot;
  });
}

__global__ void __launch_bounds__(kSortThreads) sort(const __grid_constant__ SortStep step) {
  __shared__ int counters[kMostSharedCounters];
  fetch_params(step);
  ptx::follow_previous_kernel();
  // Two calls, so that the usual one is compiled with shared-memory atomics.
  if (step.routing.experts <= kMostSharedCounters) {
    sort_with(step, counters);
  } else {
    sort_with(step, step.counters);
  }
}

// For a decode batch, whose GEMM waits on every instruction here. A thread keeps its one slot's
// place among those of its expert, so the ids are read once, and only an expert of several tiles
// needs divisions.
__global__ void __launch_bounds__(kSortThreads) short_sort(const __grid_constant__ SortStep step) {
  __shared__ int counters[kSortThreads];
  if (step.starts_next_early) ptx::let_next_kernel_start();
  fetch_params(step);
  const Schedule& schedule = step.schedule;
  const int own = threadIdx.x;  // slot, and expert
  const int place = ptx::opaque(step.routing.place_of(min(own, schedule.slots - 1)));
  counters[own] = 0;
  __syncthreads();
  ptx::follow_previous_kernel();

  const int expert = own < schedule.slots ? step.routing.expert_in(place) : -1;
  const int before = expert >= 0 ? atomicAdd(&counters[expert], 1) : 0;
  __syncthreads();
  const int rows = counters[own];
  const int tiles = rows <= schedule.tile_tokens ? min(rows, 1) : schedule.tiles_for(rows);
  Counts total;
  const Counts end = block_prefix_sum({rows, tiles}, total);
  const TokenTile all{own, end.slots - rows, rows};
  counters[own] = all.first;
  if (tiles == 1) schedule.tiles[end.tiles - 1] = all;
  end_tiles(schedule, total, own, blockDim.x);
  __syncthreads();
  const int row = expert >= 0 ? counters[expert] + before : -1;
  if (own < schedule.slots) schedule.row_of_slot[own] = row;
  if (row >= 0) schedule.slot_of_row[row] = own;
  if (tiles > 1) schedule.cut(all, schedule.tiles + end.tiles - tiles);
}

}  // namespace

const void* short_sort_entry() { return reinterpret_cast<const void*>(short_sort); }
const void* count_entry() { return reinterpret_cast<const void*>(count); }
const void* sort_entry() { return reinterpret_cast<const void*>(sort); }

}  // namespace anyfp4::core
