// Hopper's kernels for MoE layers. Each takes all of a block's shared memory; see shared.cuh.
#pragma once

#include <array>

#include "cuda/tiles.h"

namespace anyfp4::core::hopper_experts {

// name, tokens, strips, stages, row_warps, k_warps, registers, input, producer_warps
inline constexpr std::array kKernels = {
    Kernel{"sm90_experts_256x80", 80, 1, 0, 16, 1, 96, InputFormat::k16Bit, 4},
    Kernel{"sm90_experts_256x112", 112, 1, 0, 16, 1, 96, InputFormat::k16Bit, 4},
    Kernel{"sm90_experts_192x192", 192, 1, 0, 12, 1, 128, InputFormat::k16Bit, 4},
    Kernel{"sm90_fp8_experts_256x80", 80, 1, 0, 16, 1, 96, InputFormat::kFp8, 4},
    Kernel{"sm90_fp8_experts_192x192", 192, 1, 0, 12, 1, 128, InputFormat::kFp8, 4},
    Kernel{"sm90_fp8_experts_128x288", 288, 1, 0, 8, 1, 168, InputFormat::kFp8, 4},
};

// A job's MMAs are as wide as the next multiple of this many tokens.
constexpr int token_multiple(const Kernel& kernel) { return kernel.tokens > 192 ? 16 : 8; }

// Two steps to a stage halve the barriers, and memory is read 10% faster in their longer runs. Wide
// tiles have no room for that, and a step of FP8 is already as long.
constexpr int stage_steps(const Kernel& kernel) {
  return !kernel.is_fp8() && kernel.tokens <= 80 ? 2 : 1;
}

// How much of the intermediate a stage holds for quantizing: it takes the place of the inputs or of
// the weights, whichever has more room in either format.
constexpr int kLeastFp8StripBytes = 2 * TiledLayout::tile_bytes(32);
constexpr int stage_bytes_to_quantize(const Kernel& kernel) {
  return std::max(kernel.tokens * kInputRowBytes, kernel.row_warps * kLeastFp8StripBytes);
}

}  // namespace anyfp4::core::hopper_experts
