// Hopper's kernels for linear layers, and their shared memory.
#pragma once

#include <array>

#include "cuda/occupancy.h"
#include "cuda/tiles.h"
#include "pack/fp8_order.h"

namespace anyfp4::core::hopper_linear {

// name, tokens, strips, stages, row_warps, k_warps, registers, input, producer_warps
inline constexpr std::array kKernels = {
    Kernel{"sm90_wgmma_64x16", 16, 1, 0, 4, 2, 80, InputFormat::k16Bit, 4},
    Kernel{"sm90_wgmma_64x32", 32, 1, 0, 4, 2, 168, InputFormat::k16Bit, 4},
    Kernel{"sm90_wgmma_64x64", 64, 1, 0, 4, 2, 168, InputFormat::k16Bit, 4},
    Kernel{"sm90_wgmma_64x128", 128, 1, 0, 4, 2, 168, InputFormat::k16Bit, 4},
    Kernel{"sm90_wgmma_192x16", 16, 1, 0, 12, 1, 128, InputFormat::k16Bit, 4},
    Kernel{"sm90_wgmma_128x32", 32, 1, 0, 8, 1, 168, InputFormat::k16Bit, 4},
    Kernel{"sm90_wgmma_192x32", 32, 1, 0, 12, 1, 128, InputFormat::k16Bit, 4},
    Kernel{"sm90_wgmma_128x64", 64, 1, 0, 8, 1, 168, InputFormat::k16Bit, 4},
    Kernel{"sm90_wgmma_192x64", 64, 1, 0, 12, 1, 128, InputFormat::k16Bit, 4},
    Kernel{"sm90_wgmma_128x128", 128, 1, 0, 8, 1, 168, InputFormat::k16Bit, 4},
    Kernel{"sm90_wgmma_192x128", 128, 1, 0, 12, 1, 128, InputFormat::k16Bit, 4},
    Kernel{"sm90_wgmma_128x192", 192, 1, 0, 8, 1, 168, InputFormat::k16Bit, 4},
    Kernel{"sm90_wgmma_128x256", 256, 1, 0, 8, 1, 168, InputFormat::k16Bit, 4},
    Kernel{"sm90_wgmma_192x256", 256, 1, 0, 12, 1, 128, InputFormat::k16Bit, 4},
    Kernel{"sm90_fp8_64x64", 64, 1, 0, 4, 2, 168, InputFormat::kFp8, 4},
    Kernel{"sm90_fp8_64x128", 128, 1, 0, 4, 2, 168, InputFormat::kFp8, 4},
    Kernel{"sm90_fp8_256x32", 32, 1, 0, 16, 1, 96, InputFormat::kFp8, 4},
    Kernel{"sm90_fp8_128x64", 64, 1, 0, 8, 1, 168, InputFormat::kFp8, 4},
    Kernel{"sm90_fp8_192x64", 64, 1, 0, 12, 1, 128, InputFormat::kFp8, 4},
    Kernel{"sm90_fp8_128x128", 128, 1, 0, 8, 1, 168, InputFormat::kFp8, 4},
    Kernel{"sm90_fp8_192x128", 128, 1, 0, 12, 1, 128, InputFormat::kFp8, 4},
    Kernel{"sm90_fp8_128x192", 192, 1, 0, 8, 1, 168, InputFormat::kFp8, 4},
    Kernel{"sm90_fp8_128x256", 256, 1, 0, 8, 1, 168, InputFormat::kFp8, 4},
    Kernel{"sm90_fp8_192x256", 256, 1, 0, 12, 1, 128, InputFormat::kFp8, 4},
};

// A block that takes half of an SM starts under the kernel before it. Only the narrowest tile keeps
// enough bytes in flight with so little.
constexpr int blocks_to_an_sm(const Kernel& kernel) {
  return 65536 / (kernel.registers * 32 * (kernel.warps() + kernel.producer_warps));
}

constexpr int most_shared_bytes(const Kernel& kernel) {
  return (kLargeSharedBytes + kReservedSharedBytes) / blocks_to_an_sm(kernel) -
         kReservedSharedBytes;
}

// The largest tiles' sums leave so few registers that they take lean_loop.cuh, and their blocks
// neither quantize nor share out K.
constexpr bool is_lean(const Kernel& kernel) { return kernel.tokens * kernel.warps() > 256 * 8; }

// See later_rows.cuh. Layers with enough tokens for that have these tiles.
constexpr bool can_quantize(const Kernel& kernel) {
  return kernel.is_fp8() && kernel.tokens >= 192 && !is_lean(kernel);
}
constexpr int kQuantizingWarps = 2;
constexpr uint32_t kMostTickets = (1 << 23) - 1;

// A block's shared memory: each warpgroup's header and output, the stages of x, those of the
// weights, the table of FP8 weights, the barriers and the quantizing warps' groups. The epilogue
// overlaps the next tile's loads, so it can't reuse a stage. What is swizzled starts at a multiple
// of 1024 bytes.
struct WgmmaLayout {
  static constexpr int kMostStages = 12;
  static constexpr int kBoxTokens = 64;
  static constexpr int kBarrierBytes = 256;

  constexpr explicit WgmmaLayout(const Kernel& kernel)
      : stage_steps(kernel.is_fp8() || kernel.tokens * kernel.warps() > 1024 ||
                            kernel.tokens * kernel.k_warps > 128
                        ? 1
                        : 2),
        stage_tiles(stage_steps * step_columns(kernel) / 64),
        input_bytes(stage_steps * kernel.tokens * kInputRowBytes),
        weight_bytes(stage_tiles * kernel.row_warps * kWeightTileBytes),
        slice_tokens(std::min(kernel.tokens, kernel.row_warps <= 8 ? 64 : 32)),
        output_boxes(std::min(ceil_div(kernel.tokens, kBoxTokens), kernel.is_fp8()   ? 3
                                                                   : is_lean(kernel) ? 2
                                                                                     : 4)),
        header_bytes(round_up((2 * kWarpgroupRows + 2 * kernel.tokens) * 4, 1024)),
        team_bytes(header_bytes + round_up(std::max(slice_tokens * sums_stride(kWarpgroupRows) * 4,
                                                    output_boxes * kBoxTokens * kWarpgroupRows * 2),
                                           1024)),
        inputs(kernel.row_warps / 4 * team_bytes),
        stages(std::min(int{kMostStages},
                        (most_shared_bytes(kernel) - inputs - kFp8TableBytes - kBarrierBytes) /
                            (input_bytes + weight_bytes)) /
               kernel.k_warps * kernel.k_warps),
        weights(inputs + stages * input_bytes),
        table(weights + stages * weight_bytes),
        barriers(table + kFp8TableBytes),
        groups(barriers + kBarrierBytes),
        bytes(groups + (can_quantize(kernel) ? kQuantizingWarps * kFp8GroupsBytes : 0)) {}

  int stage_steps;  // two where that leaves each warpgroup enough stages
  int stage_tiles;  // of 64 columns
  int input_bytes;
  int weight_bytes;
  int slice_tokens;
  int output_boxes;  // one more would cost the largest tiles a stage
  int header_bytes;
  int team_bytes;

  int inputs;  // an offset, like all but `stages` below
  int stages;
  int weights;
  int table;
  int barriers;
  int groups;
  int bytes;
};

// Each block of a cluster takes at least one stage of K, and finishes a multiple of 8 tokens.
constexpr int most_k_blocks(const Kernel& kernel, int64_t columns) {
  if (is_lean(kernel)) return 1;
  const int64_t stages = ceil_div(columns, 64 * WgmmaLayout(kernel).stage_tiles);
  return static_cast<int>(std::min<int64_t>({kMostClusterBlocks, kernel.tokens / 8, stages}));
}

// Two blocks that share out K swap halves of their sums, if a warpgroup's boxes can hold one.
constexpr bool can_swap(const Kernel& kernel) {
  return WgmmaLayout(kernel).output_boxes * WgmmaLayout::kBoxTokens >= kernel.tokens;
}

// A box can't end inside a step. Rows of FP8 are padded to whole ones.
constexpr bool is_ragged(const Kernel& kernel, int64_t columns) {
  return !kernel.is_fp8() && columns % step_columns(kernel) != 0;
}

// A narrow block leaves one warpgroup idle.
constexpr int64_t row_blocks(const Launch& launch, int64_t rows) {
  return ceil_div(rows + int64_t{launch.narrow_blocks} * kWarpgroupRows, launch.rows());
}

// Two blocks with neighbouring rows can each fetch half of x for both. The GPU then draws less
// power, and so keeps a higher clock. Fewer tokens or a single wave gain nothing. An odd block out
// gets a partner that has no rows, where that costs less than pairs gain.
constexpr bool can_pair(const Kernel& kernel) { return kernel.tokens >= 192; }

constexpr bool is_paired(const Launch& launch, int64_t rows, int64_t columns, int64_t tiles,
                         int sm_count) {
  constexpr int kLeastOddBlocks = 101;
  const Kernel& kernel = *launch.kernel;
  const int64_t blocks = row_blocks(launch, rows);
  const bool even = blocks % 2 == 0 || (blocks >= kLeastOddBlocks && launch.narrow_blocks == 0);
  return can_pair(kernel) && launch.k_blocks == 1 && !is_ragged(kernel, columns) && even &&
         sm_count % 2 == 0 && blocks * tiles > sm_count;
}

}  // namespace anyfp4::core::hopper_linear
