// The persistent kernel of cuda/jobs/kernel.cuh, on the tensor cores of SM100, SM103 and SM110.
#pragma once

#include <array>

#include "cuda/jobs/design.h"

namespace anyfp4::core::sm100_tmem {

// Each has as many tokens as leave tensor memory room for two steps of operands.
// name, tokens, strips, stages, row_warps, k_warps, registers, input, producer_warps
inline constexpr std::array kKernels = {
    Kernel{"sm100_tmem_256x192", 192, 2, 0, 8, 1, 168, InputFormat::k16Bit, 4},
    Kernel{"sm100_tmem_mxfp8_256x128", 128, 2, 0, 8, 1, 168, InputFormat::kMxfp8, 4},
    Kernel{"sm100_tmem_nvfp4_256x128", 128, 2, 0, 8, 1, 168, InputFormat::kNvfp4, 4},
    Kernel{"sm100_tmem_mxfp4_256x128", 128, 2, 0, 8, 1, 168, InputFormat::kMxfp4, 4},
};

// With fewer bits they share their weights with CUTLASS's GEMMs, which serve linear layers better,
// and can read them in place.
constexpr jobs::Design design_of(const Kernel& kernel) {
  return {.kernel = kernel,
          .layout = kernel.quantizes() ? Layout::kBlackwell : Layout::kTiled,
          .shared_bytes = kLargeSharedBytes,
          .token_multiple = 16,
          .open_jobs = 4,
          .slice_lines = 32,
          .serves_linear = !kernel.quantizes()};
}

const void* entry(size_t row, int block, Dtype dtype);

// Takes a QuantizeStep, and writes records.
const void* quantize_entry(InputFormat format, Dtype dtype);

}  // namespace anyfp4::core::sm100_tmem
