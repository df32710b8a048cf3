// Hopper's kernels for MoE layers. Each is cuda/jobs/kernel.cuh with all of a block's shared
// memory.
#pragma once

#include <array>

#include "cuda/jobs/design.h"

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

constexpr jobs::Design design_of(const Kernel& kernel) {
  return {.kernel = kernel,
          .shared_bytes = kLargeSharedBytes,
          // Two steps to a stage halve the barriers, and memory is read 10% faster in their longer
          // runs. Wide tiles have no room for that, and a step of FP8 is already as long.
          .stage_steps = !kernel.is_fp8() && kernel.tokens <= 80 ? 2 : 1,
          .token_multiple = kernel.tokens > 192 ? 16 : 8,
          // With K as short as 512, the stages of three jobs can be in the ring at once.
          .open_jobs = 4,
          .slice_lines = kernel.tokens % 32 == 0 ? 32 : 16,
          // That leaves the consumers more issue slots, which only wide tiles are short of.
          .boxes_rows = kernel.tokens >= 192,
          .serves_linear = false};
}

template <int kBlock>
const void* entry(size_t row, Dtype dtype);

}  // namespace anyfp4::core::hopper_experts
