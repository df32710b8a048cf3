// What a family decides about the persistent kernel of kernel.cuh.
#pragma once

#include "cuda/tiles.h"

namespace anyfp4::core::jobs {

struct Design {
  Kernel kernel;
  int shared_bytes;
  int step_columns;
  int step_bytes;  // of a row of x
  int stage_steps;
  int token_multiple;  // A job's MMAs are as wide as the next multiple of this many tokens.
  int open_jobs;       // the most that a block has at once
  int slice_lines;     // see output.cuh
  bool serves_linear;  // Without that, the kernel has no code for linear layers.

  constexpr int strips() const { return kernel.row_warps * kernel.strips; }

  constexpr int64_t quantized_row_bytes(int64_t columns) const {
    return ceil_div(columns, step_columns) * step_bytes;
  }

  // How much of the intermediate a stage holds for quantizing: it takes the place of the inputs or
  // of the weights, whichever has more room in either format.
  constexpr int stage_bytes_to_quantize() const {
    return std::max(kernel.tokens * step_bytes,
                    strips() * step_columns / 64 * TiledLayout::tile_bytes(32));
  }
};

}  // namespace anyfp4::core::jobs
