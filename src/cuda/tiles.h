// The sizes that the shared stages agree on. Families work out their shared memory from these, on
// the host and in their kernels alike.
#pragma once

#include <algorithm>

#include "pack/block_order.h"
#include "plan/kernel.h"

namespace anyfp4::core {

// What SM86, SM89, SM120 and SM121 give a block, and what SM90, SM100, SM103 and SM110 do.
constexpr int kPortableSharedBytes = 99 * 1024;
constexpr int kLargeSharedBytes = 227 * 1024;

constexpr int kWarpgroupRows = 4 * kStripRows;
constexpr int kMostClusterBlocks = 8;

// One strip's 64 columns, with room for the most scales.
constexpr int kWeightTileBytes = TiledLayout::tile_bytes(16);

// Eight FP8 magnitudes for each stored scale.
constexpr int kFp8TableBytes = 256 * 8;

// For a few tokens, a warp's *step* is four chunks of each row.
constexpr int kDecodeStepColumns = 128;
constexpr int kDecodeRowBytes = 2 * kDecodeStepColumns + 32;  // a step of one token, with padding

// For more, it is 128 bytes of each row of x or, if x is block-scaled, one group of four MX scales.
constexpr int kInputRowBytes = 128;
constexpr int step_columns(const Kernel& kernel) {
  return kernel.quantizes() ? kFp8GroupColumns : kInputRowBytes / 2;
}

// Blocks that run together share a group of tiles of tokens, and their weights, in L2. More than
// 1024 tokens of a wide layer don't stay there.
constexpr int most_tiles_in_group(const Kernel& kernel) {
  return std::min(8, 1024 / kernel.tokens);
}

// Where each expert has about one tile, its tiles share nothing with their neighbours.
constexpr int tiles_in_group(const Kernel& kernel, int tiles, int experts) {
  const int sharing = tiles / std::max(experts, 1);
  return ceil_div(tiles, ceil_div(tiles, std::clamp(sharing, 1, most_tiles_in_group(kernel))));
}

// Divides a block's number by a group's tiles with a multiplication by 2^32 over them, rounded up.
// That is exact, since a group has at most 8 tiles and under 2^29 blocks.
class GroupDivisor {
 public:
  constexpr explicit GroupDivisor(int tiles) : reciprocal_(ceil_div(uint64_t{1} << 32, tiles)) {}
  constexpr int divide(uint32_t block) const { return static_cast<int>(block * reciprocal_ >> 32); }

 private:
  uint64_t reciprocal_;
};

// A Block's shared memory starts with its rows' scales and biases and its tokens' slots. The
// tokens' scales follow if x is quantized, and then the table if it is FP8.
constexpr int header_bytes(const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  return round_up((2 * launch.rows() + (kernel.quantizes() ? 2 : 1) * kernel.tokens) * 4, 128) +
         (kernel.is_fp8() ? kFp8TableBytes : 0);
}

// The epilogue has FP32 sums, [k_warps][tokens][rows + 4]. The four spare floats put the tokens of
// an MMA quad in different banks.
constexpr int sums_stride(int rows) { return rows + 4; }

constexpr int sums_bytes(const Launch& launch, int tokens) {
  return launch.k_warps * tokens * sums_stride(launch.rows()) * 4;
}

// They reuse the main loop's pipeline. Where a large tile's don't fit there, the epilogue takes its
// tokens in equal slices.
constexpr int slice_tokens(const Launch& launch, int pipeline_bytes) {
  int tokens = launch.kernel->tokens;
  while (sums_bytes(launch, tokens) > pipeline_bytes) tokens /= 2;
  return tokens;
}

}  // namespace anyfp4::core
