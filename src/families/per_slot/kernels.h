// The kernel for an MoE at a token or two, on any GPU.
#pragma once

#include "cuda/block_router.h"
#include "cuda/tiles.h"
#include "layer/steps.h"

namespace anyfp4::core::per_slot {

// name, tokens, strips, stages, row_warps, k_warps, registers
inline constexpr Kernel kKernel{"sm80_per_slot", 1, 1, 2, 0, 0, 64};

// A block has an inbox for its cluster's totals with its barrier, each warp's 16 sums, and each
// warp's ring.
constexpr int kMostWarps = 32;
constexpr int kHeaderBytes = kMostClusterBlocks * kStripRows * 4 + 128;
constexpr int kRingBytes = 2 * (2 * kWeightTileBytes + kDecodeRowBytes);

constexpr int shared_bytes(int warps) {
  return kHeaderBytes + warps * (kStripRows * 4 + kRingBytes);
}

static_assert(shared_bytes(kMostWarps) + sizeof(RouterChoice) <= kPortableSharedBytes);

struct UpParams : Gemm {
  constexpr int rows() const { return activation.gated() ? 2 * outputs : outputs; }

  Routing routing;
  int slots = 0;
  bool weights_on_input = false;
  Activation activation;
  const float* out_scale = nullptr;

  // A warp's piece of the down weights, and how much of it to prefetch.
  const uint8_t* down_weights = nullptr;
  int64_t down_expert_bytes = 0;
  uint32_t prefetch_stride = 0;
  uint32_t prefetch_bytes = 0;

  // If it has a token, every block routes that first. Its scratch lies over the sums and the rings.
  RouteStep route;
  int choice_offset = 0;  // in shared memory
};

// The down GEMM and the weighted sum in one, so `out` has a row to a token.
struct DownParams : Gemm {
  Routing routing;
  bool weights_on_input = false;
  float sum_scale = 1;
  int k_blocks = 1;
};

struct Entries {
  const void* up;
  const void* down;
};
Entries entries(const Packed& weights, Dtype dtype);

}  // namespace anyfp4::core::per_slot
