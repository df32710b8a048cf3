// The kernels that need only SM80's instructions, or SM89's for FP8, and 99 KiB of shared memory.
#pragma once

#include <array>

#include "cuda/tiles.h"
#include "plan/schedule.h"

namespace anyfp4::core::portable {

enum class Loop { kDecode, kPrefill, kWidePrefill, kScalar };

struct Row : Kernel {
  Loop loop;
};

// name, tokens, strips, stages, row_warps, k_warps, registers, input
inline constexpr std::array kKernels = {
    Row{{"sm80_decode_2", 2, 1, 2, 0, 0, 64}, Loop::kDecode},
    Row{{"sm80_decode_8", 8, 2, 2, 0, 0, 96}, Loop::kDecode},
    Row{{"sm80_prefill_32x16", 16, 2, 5, 1, 4, 96}, Loop::kPrefill},
    Row{{"sm80_prefill_64x16", 16, 2, 6, 2, 2, 96}, Loop::kPrefill},
    Row{{"sm80_prefill_64x32", 32, 2, 3, 2, 4, 128}, Loop::kPrefill},
    Row{{"sm80_prefill_128x32", 32, 2, 5, 4, 1, 128}, Loop::kPrefill},
    Row{{"sm80_prefill_128x64", 64, 2, 4, 4, 1, 168}, Loop::kPrefill},
    Row{{"sm80_prefill_256x128", 128, 2, 3, 8, 1, 255}, Loop::kPrefill},
    Row{{"sm80_prefill_256x192", 192, 2, 3, 8, 1, 255}, Loop::kWidePrefill},
    Row{{"sm89_fp8_128x64", 64, 2, 2, 4, 1, 255, InputFormat::kFp8}, Loop::kPrefill},
    Row{{"sm89_fp8_256x96", 96, 2, 3, 8, 1, 255, InputFormat::kFp8}, Loop::kPrefill},
    Row{{"sm80_scalar", 8, 1, 1, 1, 8, 128}, Loop::kScalar},
};

// A prefill kernel has a main loop for each multiple of this many tokens. From 112 on, the wide one
// has finer steps.
constexpr int kWidthStep = 32;
constexpr int kWideWidthStep = 8;

// The wide kernel has two stages of x, three of weights, 64 bytes of addresses to a thread, and its
// tile.
struct WideLayout {
  static constexpr int kTokens = 192;
  static constexpr int kThreads = 256;
  static constexpr int kInputBytes = kTokens * kInputRowBytes;
  static constexpr int kWeightBytes = kThreads / 32 * 2 * kWeightTileBytes;
  static constexpr int kPipelineBytes = 2 * kInputBytes + 3 * kWeightBytes;
  static constexpr int kTableBytes = 64 * kThreads;
  static constexpr int kTileOffset = kPipelineBytes + kTableBytes;
  static constexpr int kBytes = kTileOffset + sizeof(TokenTile);
};

// One step of one warp.
constexpr int decode_stage_bytes(const Kernel& kernel, int tile_tokens) {
  return kernel.strips * 2 * kWeightTileBytes + tile_tokens * kDecodeRowBytes;
}

constexpr int prefill_pipeline_bytes(const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  const int weights = launch.rows() / kStripRows * step_columns(kernel) / 64 * kWeightTileBytes;
  return kernel.stages * launch.k_warps * (weights + kernel.tokens * kInputRowBytes);
}

// After the header comes the main loop's pipeline, and later the epilogue's sums.
constexpr int shared_bytes(Loop loop, const Launch& launch, int tile_tokens) {
  if (loop == Loop::kPrefill) return header_bytes(launch) + prefill_pipeline_bytes(launch);
  if (loop == Loop::kWidePrefill) return header_bytes(launch) + WideLayout::kBytes;
  const Kernel& kernel = *launch.kernel;
  const int rings = launch.threads() / 32 * kernel.stages * decode_stage_bytes(kernel, tile_tokens);
  return header_bytes(launch) +
         std::max(loop == Loop::kDecode ? rings : 0, sums_bytes(launch, tile_tokens));
}

constexpr Loop loop_of(const Kernel& kernel) { return kKernels.at(kernel.row).loop; }

// Each takes a BlockParams. The wide kernel and those for FP8 read only the tiled layout.
template <typename L, int kBlock>
const void* entry(size_t row, Dtype dtype);
const void* fp8_entry(size_t row, int block, Dtype dtype);

}  // namespace anyfp4::core::portable
