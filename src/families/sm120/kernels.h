// The kernels for SM120 and SM121, and their shared memory.
#pragma once

#include <array>

#include "cuda/block_params.h"

namespace anyfp4::core::sm120 {

// name, tokens, strips, stages, row_warps, k_warps, registers, input
inline constexpr std::array kKernels = {
    Kernel{"sm120_mxfp8_128x32", 32, 2, 3, 4, 1, 168, InputFormat::kMxfp8},
    Kernel{"sm120_mxfp8_128x64", 64, 2, 2, 4, 1, 255, InputFormat::kMxfp8},
    Kernel{"sm120_mxfp8_256x128", 128, 2, 2, 8, 1, 255, InputFormat::kMxfp8},
    Kernel{"sm120_nvfp4_128x32", 32, 2, 4, 4, 1, 168, InputFormat::kNvfp4},
    Kernel{"sm120_nvfp4_128x64", 64, 2, 3, 4, 1, 255, InputFormat::kNvfp4},
    Kernel{"sm120_nvfp4_256x128", 128, 2, 3, 8, 1, 255, InputFormat::kNvfp4},
    Kernel{"sm120_mxfp4_128x32", 32, 2, 4, 4, 1, 168, InputFormat::kMxfp4},
    Kernel{"sm120_mxfp4_128x64", 64, 2, 3, 4, 1, 255, InputFormat::kMxfp4},
    Kernel{"sm120_mxfp4_256x128", 128, 2, 3, 8, 1, 255, InputFormat::kMxfp4},
};

// One step of a block. It starts with the codes of the weights.
struct StageLayout {
  static constexpr int kWeightRowBytes = kFp8GroupColumns / 2;

  constexpr explicit StageLayout(const Kernel& kernel)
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

constexpr int pipeline_bytes(const Kernel& kernel) {
  return kernel.stages * StageLayout(kernel).bytes;
}

constexpr int shared_bytes(const Kernel& kernel) {
  return header_bytes({&kernel, kernel.row_warps}) + pipeline_bytes(kernel);
}

struct Params : BlockParams {
  const uint8_t* x_block_scales;
};

const void* entry(size_t row, Dtype dtype);

}  // namespace anyfp4::core::sm120
