// The kernel registry. The GPU code is instantiated from this table, and the planner and the
// kernels take their shared memory sizes from the same functions.
#pragma once

#include <algorithm>
#include <array>

#include "pack/layout.h"

namespace anyfp4::core {

enum class Family { kCpu, kDecode, kPrefill, kScalar };

// A block computes `tokens` tokens x (row_warps x strips x 16) weight rows, and its k_warps share
// out K. Every kernel serves linear and MoE layers of any size.
struct Kernel {
  const char* name;
  Family family;
  int tokens;
  int strips;     // to a warp
  int stages;     // loads in flight
  int row_warps;  // 0 where the planner chooses for each problem
  int k_warps;
  int registers;  // a thread's budget
};

inline constexpr std::array kKernels = {
    Kernel{"cpu_simd", Family::kCpu, 48, 4, 1, 1, 1, 0},
    Kernel{"sm80_decode_2", Family::kDecode, 2, 1, 2, 0, 0, 64},
    Kernel{"sm80_decode_8", Family::kDecode, 8, 2, 2, 0, 0, 96},
    Kernel{"sm80_prefill_32x16", Family::kPrefill, 16, 2, 5, 1, 4, 96},
    Kernel{"sm80_prefill_64x16", Family::kPrefill, 16, 2, 6, 2, 2, 96},
    Kernel{"sm80_prefill_64x32", Family::kPrefill, 32, 2, 3, 2, 4, 128},
    Kernel{"sm80_prefill_128x32", Family::kPrefill, 32, 2, 5, 4, 1, 128},
    Kernel{"sm80_prefill_128x64", Family::kPrefill, 64, 2, 4, 4, 1, 168},
    Kernel{"sm80_prefill_256x128", Family::kPrefill, 128, 2, 3, 8, 1, 255},
    Kernel{"sm80_scalar", Family::kScalar, 8, 1, 1, 1, 8, 128},
};

// One GEMM's kernel, with all that the table leaves open filled in.
struct Launch {
  const Kernel* kernel = nullptr;
  int row_warps = 1;
  int k_warps = 1;
  int spare_shared_bytes = 0;  // asked for only to keep more blocks off an SM

  constexpr int rows() const { return row_warps * kernel->strips * kStripRows; }
  constexpr int threads() const { return row_warps * k_warps * 32; }
};

// What SM86, SM89, SM120 and SM121 give a block.
constexpr int kPortableSharedBytes = 99 * 1024;

constexpr int kDecodeStepColumns = 128;
constexpr int kDecodeRowBytes = 2 * kDecodeStepColumns + 32;  // a step of one token, with padding
constexpr int kPrefillStepColumns = 64;

// A block's shared memory starts with its rows' scales and biases and its tokens' slots.
constexpr int header_bytes(const Launch& launch) {
  return round_up((2 * launch.rows() + launch.kernel->tokens) * 4, 128);
}

// One strip's 64 columns, with room for the most scales.
constexpr int kWeightTileBytes = TiledLayout::tile_bytes(16);

// One step of one warp.
constexpr int decode_stage_bytes(const Kernel& kernel, int tile_tokens) {
  return kernel.strips * 2 * kWeightTileBytes + tile_tokens * kDecodeRowBytes;
}

// After the header, the pipeline of the main loop.
constexpr int pipeline_bytes(const Launch& launch, int tile_tokens) {
  const Kernel& kernel = *launch.kernel;
  if (kernel.family == Family::kDecode) {
    return launch.threads() / 32 * kernel.stages * decode_stage_bytes(kernel, tile_tokens);
  }
  if (kernel.family != Family::kPrefill) return 0;
  const int weights = launch.rows() / kStripRows * kWeightTileBytes;
  return kernel.stages * launch.k_warps * (weights + kernel.tokens * kPrefillStepColumns * 2);
}

// The epilogue reuses that space for FP32 sums, [k_warps][tokens][rows + 4]. The four spare floats
// put the tokens of an MMA quad in different banks.
constexpr int sums_stride(int rows) { return rows + 4; }

constexpr int sums_bytes(const Launch& launch, int tokens) {
  return launch.k_warps * tokens * sums_stride(launch.rows()) * 4;
}

// Where the sums of a large tile don't fit, the epilogue takes its tokens in equal slices.
constexpr int slice_tokens(const Launch& launch, int tile_tokens) {
  if (launch.kernel->family != Family::kPrefill) return tile_tokens;
  int tokens = launch.kernel->tokens;
  while (sums_bytes(launch, tokens) > pipeline_bytes(launch, tokens)) tokens /= 2;
  return tokens;
}

constexpr int shared_bytes(const Launch& launch, int tile_tokens) {
  if (launch.kernel->family == Family::kCpu) return 0;
  return header_bytes(launch) + std::max(pipeline_bytes(launch, tile_tokens),
                                         sums_bytes(launch, slice_tokens(launch, tile_tokens)));
}

}  // namespace anyfp4::core
