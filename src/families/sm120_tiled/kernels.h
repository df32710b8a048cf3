// The persistent kernel of cuda/jobs/kernel.cuh, on SM120's block-scaled MMAs and the tiled layout.
#pragma once

#include <array>

#include "cuda/jobs/design.h"

namespace anyfp4::core::sm120_tiled {

// The narrower tile is for linear layers with too few rows to fill the GPU.
// name, tokens, strips, stages, row_warps, k_warps, registers, input, producer_warps
inline constexpr std::array kKernels = {
    Kernel{"sm120_tiled_mxfp8_256x128", 128, 2, 0, 8, 1, 168, InputFormat::kMxfp8, 4},
    Kernel{"sm120_tiled_nvfp4_128x128", 128, 1, 0, 8, 1, 168, InputFormat::kNvfp4, 4},
    Kernel{"sm120_tiled_nvfp4_256x128", 128, 2, 0, 8, 1, 168, InputFormat::kNvfp4, 4},
    Kernel{"sm120_tiled_mxfp4_256x128", 128, 2, 0, 8, 1, 168, InputFormat::kMxfp4, 4},
};

constexpr jobs::Design design_of(const Kernel& kernel) {
  return {.kernel = kernel,
          .shared_bytes = kPortableSharedBytes,
          .token_multiple = 8,
          // The third lets a GEMM's loads follow another's across a job that quantizes. With more,
          // NVFP4's wide tile would have room for only two stages.
          .open_jobs = 3,
          .even_blocks = false,
          .serves_linear = true,
          .releasing_lanes = 32};
}

const void* entry(size_t row, int block, Dtype dtype);

// Takes a QuantizeStep, and writes records.
const void* quantize_entry(InputFormat format, Dtype dtype);

}  // namespace anyfp4::core::sm120_tiled
