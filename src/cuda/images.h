// The entry points of the GPU kernels, and what their launcher must know about them.
#pragma once

#include <array>

#include "layer/steps.h"
#include "pack/pack_row.h"
#include "plan/kernels.h"

namespace anyfp4::core {

// Blocks are (32, k_warps, row_warps). Token tiles are taken in groups: blockIdx.x runs through a
// group's tiles for each block of rows in turn, and y and z number the groups. The blocks that run
// together then share both weights and x in L2.
struct GemmParams {
  GemmParams(const GemmStep& step, int group_tiles, int cluster_blocks)
      : gemm(step),
        group(group_tiles),
        k_blocks(cluster_blocks),
        reciprocal(ceil_div(uint64_t{1} << 32, group_tiles)) {}

  // Exact while a group has at most 8 tiles, as there are under 2^29 blocks along x.
  constexpr int row_block(uint32_t block) const {
    return static_cast<int>(block * reciprocal >> 32);
  }
  constexpr int tile_in_group(uint32_t block) const {
    return static_cast<int>(block) - row_block(block) * group;
  }

  GemmStep gemm;
  int group;
  int k_blocks;
  uint64_t reciprocal;

  // The per-slot kernel: a warp's piece of the down weights, and how much of it to prefetch.
  uint32_t prefetch_stride = 0;
  uint32_t prefetch_bytes = 0;
};

// In the order of kKernels; null for a kernel of another kind.
using GemmEntries = std::array<const void*, kKernels.size()>;

template <typename L, int kBlock>
const GemmEntries& gemm_entries(Dtype dtype);

// The same for Stage::kExpertsDownAndSum.
template <typename L, int kBlock>
const GemmEntries& down_and_sum_entries(Dtype dtype);

// The prefill kernels in FP8, which read the tiled layout, and SM120's, which read Blackwell's.
const GemmEntries& sm89_entries(int block, Dtype dtype);
const GemmEntries& sm120_entries(Dtype dtype);

// Takes a RouteStep. Blocks are (32, kRouteTokens).
constexpr int kRouteTokens = 4;
const void* route_entry(Dtype dtype);

// Takes an InputStep. One block to a token.
constexpr int kInputThreads = 256;
const void* input_entry(Dtype dtype);

// Takes a QuantizeStep. Blocks are (threads to a row, rows), at most kQuantizeThreads.
constexpr int kQuantizeThreads = 512;
constexpr int quantize_shared_bytes(InputFormat format) {
  return (format == InputFormat::kFp8 ? kQuantizeThreads / 4 * (kFp8GroupColumns + 16) : 0) + 64;
}
const void* quantize_entry(Dtype dtype, int block);
const void* quantize_blocks_entry(Dtype dtype, InputFormat format);

// Both take a SortStep, in sort_blocks() blocks of whole warps, up to kSortThreads. If there are
// several, they count first.
constexpr int kSortThreads = 1024;
const void* count_entry();
const void* sort_entry();

// Takes a SumStep. One block to sum_columns() columns of a token, tokens along x.
constexpr int kSumThreads = 128;
constexpr int sum_columns(Partials form) { return (form == Partials::kBf16 ? 8 : 4) * kSumThreads; }
const void* sum_entry(Dtype dtype, Partials form);

// Takes a PackJob and a PackReport*. One warp to a row.
constexpr int kPackThreads = 128;
const void* pack_entry(Layout layout, int block);

}  // namespace anyfp4::core
