// The kernel registry. The GPU code is instantiated from this table, and the planner and the
// kernels take their shared memory sizes from the same functions.
#pragma once

#include <algorithm>
#include <array>

#include "pack/block_order.h"
#include "pack/layout.h"

namespace anyfp4::core {

enum class Family {
  kCpu,
  kPerSlot,
  kDecode,
  kPrefill,
  kWgmma,
  kExperts,
  kSm120,
  kTcgen05,
  kScalar
};

// A block computes `tokens` tokens x (row_warps x strips x 16) weight rows, and has k_warps sets of
// those warps, which share out K. Every kernel serves layers of any size, and all but the per-slot
// and experts families serve linear ones as well as MoEs.
struct Kernel {
  const char* name;
  Family family;
  int tokens;
  int strips;     // to a warp
  int stages;     // loads in flight; 0 for as many as fit
  int row_warps;  // 0 where the planner chooses for each problem
  int k_warps;
  int registers;  // a thread's budget
  InputFormat input = InputFormat::k16Bit;

  constexpr int warps() const { return row_warps * k_warps; }
  constexpr Precision precision() const { return precision_of(input); }
  constexpr bool quantizes() const { return input != InputFormat::k16Bit; }
  constexpr bool is_fp8() const { return input == InputFormat::kFp8; }
  constexpr bool is_hopper() const {
    return family == Family::kWgmma || family == Family::kExperts;
  }

  // Where weights take most of the time, FP8 is no faster, but the bytes of the partials count.
  constexpr Arithmetic arithmetic(Precision allowed) const {
    return {input, family == Family::kTcgen05,
            quantizes() || (family == Family::kExperts && allowed != Precision::kA16)};
  }

  // Blackwell's own kernels have never run on it, and are used only once `tune` has admitted them.
  constexpr bool is_native() const { return is_block_scaled(input); }

  constexpr bool is_for_moe() const {
    return family == Family::kPerSlot || family == Family::kExperts;
  }

  // A tile costs as much as if it had the next multiple of this many tokens.
  constexpr int token_multiple() const { return family == Family::kExperts ? 8 : tokens; }
};

inline constexpr std::array kKernels = {
    Kernel{"cpu_simd", Family::kCpu, 48, 4, 1, 1, 1, 0},
    Kernel{"sm80_per_slot", Family::kPerSlot, 1, 1, 2, 0, 0, 64},
    Kernel{"sm80_decode_2", Family::kDecode, 2, 1, 2, 0, 0, 64},
    Kernel{"sm80_decode_8", Family::kDecode, 8, 2, 2, 0, 0, 96},
    Kernel{"sm80_prefill_32x16", Family::kPrefill, 16, 2, 5, 1, 4, 96},
    Kernel{"sm80_prefill_64x16", Family::kPrefill, 16, 2, 6, 2, 2, 96},
    Kernel{"sm80_prefill_64x32", Family::kPrefill, 32, 2, 3, 2, 4, 128},
    Kernel{"sm80_prefill_128x32", Family::kPrefill, 32, 2, 5, 4, 1, 128},
    Kernel{"sm80_prefill_128x64", Family::kPrefill, 64, 2, 4, 4, 1, 168},
    Kernel{"sm80_prefill_256x128", Family::kPrefill, 128, 2, 3, 8, 1, 255},
    Kernel{"sm89_fp8_128x64", Family::kPrefill, 64, 2, 2, 4, 1, 255, InputFormat::kFp8},
    Kernel{"sm89_fp8_256x96", Family::kPrefill, 96, 2, 3, 8, 1, 255, InputFormat::kFp8},
    Kernel{"sm90_wgmma_64x32", Family::kWgmma, 32, 1, 0, 4, 2, 168},
    Kernel{"sm90_wgmma_64x64", Family::kWgmma, 64, 1, 0, 4, 2, 168},
    Kernel{"sm90_wgmma_64x128", Family::kWgmma, 128, 1, 0, 4, 2, 168},
    Kernel{"sm90_wgmma_128x32", Family::kWgmma, 32, 1, 0, 8, 1, 168},
    Kernel{"sm90_wgmma_192x32", Family::kWgmma, 32, 1, 0, 12, 1, 128},
    Kernel{"sm90_wgmma_128x64", Family::kWgmma, 64, 1, 0, 8, 1, 168},
    Kernel{"sm90_wgmma_192x64", Family::kWgmma, 64, 1, 0, 12, 1, 128},
    Kernel{"sm90_wgmma_128x128", Family::kWgmma, 128, 1, 0, 8, 1, 168},
    Kernel{"sm90_wgmma_192x128", Family::kWgmma, 128, 1, 0, 12, 1, 128},
    Kernel{"sm90_wgmma_128x192", Family::kWgmma, 192, 1, 0, 8, 1, 168},
    Kernel{"sm90_wgmma_128x256", Family::kWgmma, 256, 1, 0, 8, 1, 168},
    Kernel{"sm90_fp8_64x64", Family::kWgmma, 64, 1, 0, 4, 2, 168, InputFormat::kFp8},
    Kernel{"sm90_fp8_64x128", Family::kWgmma, 128, 1, 0, 4, 2, 168, InputFormat::kFp8},
    Kernel{"sm90_fp8_256x32", Family::kWgmma, 32, 1, 0, 16, 1, 96, InputFormat::kFp8},
    Kernel{"sm90_fp8_128x64", Family::kWgmma, 64, 1, 0, 8, 1, 168, InputFormat::kFp8},
    Kernel{"sm90_fp8_192x64", Family::kWgmma, 64, 1, 0, 12, 1, 128, InputFormat::kFp8},
    Kernel{"sm90_fp8_128x128", Family::kWgmma, 128, 1, 0, 8, 1, 168, InputFormat::kFp8},
    Kernel{"sm90_fp8_192x128", Family::kWgmma, 128, 1, 0, 12, 1, 128, InputFormat::kFp8},
    Kernel{"sm90_fp8_128x192", Family::kWgmma, 192, 1, 0, 8, 1, 168, InputFormat::kFp8},
    Kernel{"sm90_fp8_128x256", Family::kWgmma, 256, 1, 0, 8, 1, 168, InputFormat::kFp8},
    Kernel{"sm90_experts_256x80", Family::kExperts, 80, 1, 0, 16, 1, 96},
    Kernel{"sm90_experts_192x192", Family::kExperts, 192, 1, 0, 12, 1, 128},
    Kernel{"sm90_fp8_experts_256x80", Family::kExperts, 80, 1, 0, 16, 1, 96, InputFormat::kFp8},
    Kernel{"sm90_fp8_experts_192x192", Family::kExperts, 192, 1, 0, 12, 1, 128, InputFormat::kFp8},
    Kernel{"sm100_mxfp8_128x128", Family::kTcgen05, 128, 1, 0, 8, 1, 168, InputFormat::kMxfp8},
    Kernel{"sm100_nvfp4_128x128", Family::kTcgen05, 128, 1, 0, 8, 1, 168, InputFormat::kNvfp4},
    Kernel{"sm100_mxfp4_128x128", Family::kTcgen05, 128, 1, 0, 8, 1, 168, InputFormat::kMxfp4},
    Kernel{"sm120_mxfp8_128x32", Family::kSm120, 32, 2, 3, 4, 1, 168, InputFormat::kMxfp8},
    Kernel{"sm120_mxfp8_128x64", Family::kSm120, 64, 2, 2, 4, 1, 255, InputFormat::kMxfp8},
    Kernel{"sm120_mxfp8_256x128", Family::kSm120, 128, 2, 2, 8, 1, 255, InputFormat::kMxfp8},
    Kernel{"sm120_nvfp4_128x32", Family::kSm120, 32, 2, 4, 4, 1, 168, InputFormat::kNvfp4},
    Kernel{"sm120_nvfp4_128x64", Family::kSm120, 64, 2, 3, 4, 1, 255, InputFormat::kNvfp4},
    Kernel{"sm120_nvfp4_256x128", Family::kSm120, 128, 2, 3, 8, 1, 255, InputFormat::kNvfp4},
    Kernel{"sm120_mxfp4_128x32", Family::kSm120, 32, 2, 4, 4, 1, 168, InputFormat::kMxfp4},
    Kernel{"sm120_mxfp4_128x64", Family::kSm120, 64, 2, 3, 4, 1, 255, InputFormat::kMxfp4},
    Kernel{"sm120_mxfp4_256x128", Family::kSm120, 128, 2, 3, 8, 1, 255, InputFormat::kMxfp4},
    Kernel{"sm80_scalar", Family::kScalar, 8, 1, 1, 1, 8, 128},
};

constexpr size_t index_of(const Kernel& kernel) { return &kernel - kKernels.data(); }

constexpr int kWarpgroupRows = 4 * kStripRows;

// One GEMM's kernel, with all that the table leaves open filled in.
struct Launch {
  const Kernel* kernel = nullptr;
  int row_warps = 1;
  int k_warps = 1;
  int spare_shared_bytes = 0;  // asked for only to keep more blocks off an SM
  int k_blocks = 1;            // the blocks of a cluster, which share out K
  int narrow_blocks = 0;       // wgmma: the last blocks of rows leave one warpgroup idle

  constexpr int rows() const { return row_warps * kernel->strips * kStripRows; }
  constexpr int64_t row_blocks(int64_t all_rows) const {
    return ceil_div(all_rows + int64_t{narrow_blocks} * kWarpgroupRows, rows());
  }
  constexpr int threads() const {
    return (row_warps * k_warps + (kernel->is_hopper() ? 4 : 0)) * 32;
  }
};

// Blocks that run together share this many tiles of tokens, and their weights, in L2. More than
// 1024 tokens of a wide layer don't stay there.
constexpr int most_tiles_in_group(const Kernel& kernel) {
  return std::min(8, 1024 / kernel.tokens);
}

// What SM86, SM89, SM120 and SM121 give a block.
constexpr int kPortableSharedBytes = 99 * 1024;

constexpr int kDecodeStepColumns = 128;
constexpr int kDecodeRowBytes = 2 * kDecodeStepColumns + 32;  // a step of one token, with padding
constexpr int kPrefillStepColumns = 64;
constexpr int kInputRowBytes = 2 * kPrefillStepColumns;

// A *step* of a prefill or wgmma kernel is 128 bytes of each row of x, and of an SM120 kernel one
// group of four MX scales.
constexpr int step_columns(const Kernel& kernel) {
  return kernel.quantizes() ? kFp8GroupColumns : kPrefillStepColumns;
}

// Eight FP8 magnitudes for each stored scale.
constexpr int kFp8TableBytes = 256 * 8;

// A block's shared memory starts with its rows' scales and biases and its tokens' slots. The
// tokens' scales follow if x is quantized, and then the table if it is FP8.
constexpr int header_bytes(const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  return round_up((2 * launch.rows() + (kernel.quantizes() ? 2 : 1) * kernel.tokens) * 4, 128) +
         (kernel.is_fp8() ? kFp8TableBytes : 0);
}

// One strip's 64 columns, with room for the most scales.
constexpr int kWeightTileBytes = TiledLayout::tile_bytes(16);

// One step of one warp.
constexpr int decode_stage_bytes(const Kernel& kernel, int tile_tokens) {
  return kernel.strips * 2 * kWeightTileBytes + tile_tokens * kDecodeRowBytes;
}

// A per-slot block has an inbox for its cluster's totals with its barrier, each warp's 16 sums, and
// each warp's ring.
constexpr int kMostClusterBlocks = 8;
constexpr int kMostPerSlotWarps = 32;
constexpr int kPerSlotHeaderBytes = kMostClusterBlocks * kStripRows * 4 + 128;
constexpr int kPerSlotRingBytes = 2 * (2 * kWeightTileBytes + kDecodeRowBytes);

// One step of an SM120 block. It starts with the codes of the weights.
struct Sm120Stage {
  static constexpr int kWeightRowBytes = kFp8GroupColumns / 2;

  constexpr explicit Sm120Stage(const Kernel& kernel)
      : rows(kernel.row_warps * kernel.strips * kStripRows),
        scales_in_row(kFp8GroupColumns / block_of(kernel.input)),
        input_row_bytes(kFp8GroupColumns / 8 * bits_of(kernel.input)),
        inputs(rows * kWeightRowBytes),
        weight_scales(inputs + kernel.tokens * input_row_bytes),
        input_scales(weight_scales + rows * scales_in_row),
        bytes(round_up(input_scales + kernel.tokens * scales_in_row, 128)) {}

  int rows;
  int scales_in_row;
  int input_row_bytes;

  int inputs;  // an offset, like the rest
  int weight_scales;
  int input_scales;
  int bytes;
};

// After the header, the pipeline of the main loop.
constexpr int pipeline_bytes(const Launch& launch, int tile_tokens) {
  const Kernel& kernel = *launch.kernel;
  if (kernel.family == Family::kDecode) {
    return launch.threads() / 32 * kernel.stages * decode_stage_bytes(kernel, tile_tokens);
  }
  if (kernel.family == Family::kSm120) return kernel.stages * Sm120Stage(kernel).bytes;
  if (kernel.family != Family::kPrefill) return 0;
  const int weights = launch.rows() / kStripRows * step_columns(kernel) / 64 * kWeightTileBytes;
  return kernel.stages * launch.k_warps * (weights + kernel.tokens * kInputRowBytes);
}

// The epilogue reuses that space for FP32 sums, [k_warps][tokens][rows + 4]. The four spare floats
// put the tokens of an MMA quad in different banks.
constexpr int sums_stride(int rows) { return rows + 4; }

constexpr int sums_bytes(const Launch& launch, int tokens) {
  return launch.k_warps * tokens * sums_stride(launch.rows()) * 4;
}

// Where the sums of a large tile don't fit, the epilogue takes its tokens in equal slices.
constexpr int slice_tokens(const Launch& launch, int tile_tokens) {
  const Family family = launch.kernel->family;
  if (family != Family::kPrefill && family != Family::kSm120) return tile_tokens;
  int tokens = launch.kernel->tokens;
  while (sums_bytes(launch, tokens) > pipeline_bytes(launch, tokens)) tokens /= 2;
  return tokens;
}

// What SM90, SM100, SM103 and SM110 give a block.
constexpr int kLargeSharedBytes = 227 * 1024;

// In an experts kernel, two steps to a stage halve the barriers, and memory is read 10% faster in
// their longer runs. Wide tiles have no room for that, and a step of FP8 is already as long.
constexpr int experts_stage_steps(const Kernel& kernel) {
  return !kernel.is_fp8() && kernel.tokens <= 80 ? 2 : 1;
}

// A wgmma block's shared memory: each warpgroup's header and output, the stages of x, those of the
// weights, the table of FP8 weights and the barriers. The epilogue overlaps the next tile's loads,
// so it can't reuse a stage. What is swizzled starts at a multiple of 1024 bytes.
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
        output_boxes(std::min(ceil_div(kernel.tokens, kBoxTokens), kernel.is_fp8() ? 3 : 4)),
        header_bytes(round_up((2 * kWarpgroupRows + 2 * kernel.tokens) * 4, 1024)),
        team_bytes(header_bytes + round_up(std::max(slice_tokens * sums_stride(kWarpgroupRows) * 4,
                                                    output_boxes * kBoxTokens * kWarpgroupRows * 2),
                                           1024)),
        inputs(kernel.row_warps / 4 * team_bytes),
        stages(std::min(int{kMostStages},
                        (kLargeSharedBytes - inputs - kFp8TableBytes - kBarrierBytes) /
                            (input_bytes + weight_bytes)) /
               kernel.k_warps * kernel.k_warps),
        weights(inputs + stages * input_bytes),
        table(weights + stages * weight_bytes),
        barriers(table + kFp8TableBytes),
        bytes(barriers + kBarrierBytes) {}

  int stage_steps;  // two where that leaves each warpgroup enough stages
  int stage_tiles;  // of 64 columns
  int input_bytes;
  int weight_bytes;
  int slice_tokens;
  int output_boxes;  // a fourth would cost the largest FP8 tile a stage
  int header_bytes;
  int team_bytes;

  int inputs;  // an offset, like all but `stages` below
  int stages;
  int weights;
  int table;
  int barriers;
  int bytes;
};

// Each block of a cluster takes at least one stage of K, and finishes a multiple of 8 tokens.
constexpr int most_k_blocks(const Kernel& kernel, int64_t columns) {
  const int64_t stages = ceil_div(columns, 64 * WgmmaLayout(kernel).stage_tiles);
  return static_cast<int>(std::min<int64_t>({kMostClusterBlocks, kernel.tokens / 8, stages}));
}

constexpr int shared_limit(const Kernel& kernel) {
  return kernel.is_hopper() || kernel.family == Family::kTcgen05 ? kLargeSharedBytes
                                                                 : kPortableSharedBytes;
}

constexpr int shared_bytes(const Launch& launch, int tile_tokens) {
  if (launch.kernel->family == Family::kCpu) return 0;
  if (launch.kernel->family == Family::kPerSlot) {
    return kPerSlotHeaderBytes + launch.threads() / 32 * (kStripRows * 4 + kPerSlotRingBytes);
  }
  if (launch.kernel->family == Family::kExperts || launch.kernel->family == Family::kTcgen05) {
    return kLargeSharedBytes;
  }
  if (launch.kernel->family == Family::kWgmma) return WgmmaLayout(*launch.kernel).bytes;
  return header_bytes(launch) + std::max(pipeline_bytes(launch, tile_tokens),
                                         sums_bytes(launch, slice_tokens(launch, tile_tokens)));
}

}  // namespace anyfp4::core
