// Adds up the parts of K that a block's warpgroups computed, and those of a cluster's blocks. The
// order is fixed: no atomics, no workspace, and the same bits every time.
//
// A thread deals only with the threads of the same number in other warpgroups, so `inbox` is its
// own column of [8 tokens][128 threads] quads. The inboxes lie over the stages, but for
// swap_halves().
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/stages/elements.cuh"
#include "families/hopper_linear/pipeline.cuh"

namespace anyfp4::core::hopper_linear {

constexpr int kInboxRowBytes = 128 * 16;

template <int kTokens>
constexpr int kInboxBytes = kTokens / 8 * kInboxRowBytes;

__device__ inline Quad read_inbox(uint32_t inbox, int row) {
  const auto v = ptx::load_shared<float4>(inbox + row * kInboxRowBytes);
  return {v.x, v.y, v.z, v.w};
}

// Leaves the totals with the first warpgroup.
template <int kTokens, int kTurns>
__device__ inline void add_across_block(float (&sums)[kTokens / 8][4], uint32_t inbox, int turn) {
  constexpr int kRows = kTokens / 8;
  ptx::sync_warpgroups<kTurns>();  // All are done with the stages.
  if (turn > 0) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      ptx::store_shared(inbox + ((turn - 1) * kRows + i) * kInboxRowBytes, sums[i]);
    }
  }
  ptx::sync_warpgroups<kTurns>();
  if (turn > 0) return;
#pragma unroll
  for (int i = 0; i < (kTurns - 1) * kRows; ++i) {
    const Quad part = read_inbox(inbox, i);
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[i % kRows][j] += part[j];
  }
}

// Each block of a cluster finishes an equal share of the tile's tokens, which may be empty.
template <int kTokens>
__device__ inline TokenTile own_share(const Params& params, const TokenTile& tile) {
  const int share = kTokens >> params.split_bits;
  const int first = rank_in_cluster(params) * share;
  return {0, tile.first + first, min(share, tile.count - first)};
}

// For two blocks. The inbox is where the output will go, so a warp sends as soon as it is done,
// whatever the others are at. It leaves the totals of its own share at the start of `sums`.
template <int kTokens>
__device__ inline void swap_halves(float (&sums)[kTokens / 8][4], uint32_t inbox,
                                   uint32_t barrier) {
  constexpr int kShare = kTokens / 16;
  const uint32_t other = 1 - blockIdx.x % 2;
  const auto send_from = [&](int first) {
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      ptx::send(ptx::in_block(inbox, other) + i * kInboxRowBytes, sums[first + i],
                ptx::in_block(barrier, other));
    }
  };
  ptx::wait_for_cluster();  // The other block has made its barrier.
  if (other == 1) {
    send_from(kShare);
  } else {
    send_from(0);
#pragma unroll
    for (int i = 0; i < 4 * kShare; ++i) sums[i / 4][i % 4] = sums[kShare + i / 4][i % 4];
  }
  ptx::wait_for_phase(barrier, 0);
#pragma unroll
  for (int i = 0; i < kShare; ++i) {
    const Quad part = read_inbox(inbox, i);
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[i][j] += part[j];
  }
}

// The same for any number, once all are done with their stages.
template <int kTokens, int kBlocks>
__device__ inline void add_across(float (&sums)[kTokens / 8][4], uint32_t inbox, uint32_t barrier,
                                  uint32_t rank) {
  constexpr int kShare = kTokens / 8 / kBlocks;
#pragma unroll
  for (int i = 0; i < kShare * kBlocks; ++i) {
    const uint32_t to = inbox + (rank * kShare + i % kShare) * kInboxRowBytes;
    // A send to oneself would take its turn on the links between SMs too.
    if (i / kShare == rank) {
      ptx::store_shared(to, sums[i]);
    } else {
      ptx::send(ptx::in_block(to, i / kShare), sums[i], ptx::in_block(barrier, i / kShare));
    }
  }
  ptx::wait_for_phase(barrier, 0);
#pragma unroll
  for (int i = 0; i < kShare * kBlocks; ++i) {
    const Quad part = read_inbox(inbox, i);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      sums[i % kShare][j] = i < kShare ? part[j] : sums[i % kShare][j] + part[j];
    }
  }
}

template <int kIndex, int kTokens = kKernels[kIndex].tokens>
__device__ inline void add_across_cluster(const Params& params, float (&sums)[kTokens / 8][4],
                                          uint32_t inbox, uint32_t barrier) {
  ptx::sync_cluster();
  const uint32_t rank = rank_in_cluster(params);
  if constexpr (!can_swap(kKernels[kIndex])) {
    if (params.split_bits == 1) return add_across<kTokens, 2>(sums, inbox, barrier, rank);
  }
  if constexpr (kTokens % 32 == 0) {
    if (params.split_bits == 2) return add_across<kTokens, 4>(sums, inbox, barrier, rank);
  }
  if constexpr (kTokens % 64 == 0) add_across<kTokens, 8>(sums, inbox, barrier, rank);
}

}  // namespace anyfp4::core::hopper_linear
