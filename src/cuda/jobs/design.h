// What a family decides about the persistent kernel of kernel.cuh.
#pragma once

#include "cuda/tiles.h"
#include "pack/record_order.h"

namespace anyfp4::core::jobs {

constexpr int kSlabRows = kWarpgroupRows;
constexpr int kBoxTokens = 16;

struct Design {
  Kernel kernel;
  Layout layout = Layout::kTiled;
  int shared_bytes;
  int stage_steps = 1;
  int token_multiple;   // A job's MMAs are as wide as the next multiple of this many tokens.
  int open_jobs;        // the most that a block has at once
  int slice_lines = 0;  // for a family that uses output.cuh
  // Whether blocks share out an expert's rows evenly. Otherwise all but the last are full.
  bool even_blocks = true;
  // Whether TMA brings a down job's x, whose rows follow each other. A step must be 128 bytes.
  bool boxes_rows = false;
  bool serves_linear;  // Without that, the kernel has no code for linear layers.
  // Of a consumer warp, that release a stage or a job: 1 or 32. One is enough after a
  // __syncwarp(), but racecheck doesn't see that, and would report the other lanes' reads.
  int releasing_lanes = 1;

  constexpr int strips() const { return kernel.row_warps * kernel.strips; }
  constexpr bool in_records() const { return is_block_scaled(kernel.input); }
  constexpr Records records() const { return {kernel.input, layout}; }

  // Whether a row of x has a scale of its own, and so an MoE's GEMMs have a job between them.
  constexpr bool scales_rows() const { return kernel.is_fp8() || has_row_scale(kernel.input); }

  // Jobs take whole bands of slabs, since the Blackwell layout keeps 128 rows' scales together.
  constexpr int band_slabs() const { return layout == Layout::kBlackwell ? 2 : 1; }

  constexpr int step_columns() const {
    return in_records() ? records().columns() : core::step_columns(kernel);
  }

  // Of a row of x, like the next.
  constexpr int step_bytes() const { return in_records() ? records().bytes() : kInputRowBytes; }

  constexpr int64_t quantized_row_bytes(int64_t columns) const {
    return ceil_div(columns, step_columns()) * step_bytes();
  }

  // Of a step, in either layout.
  constexpr int strip_bytes(int block) const {
    return step_columns() / 64 * TiledLayout::tile_bytes(block);
  }

  // How much of the intermediate a stage holds for quantizing: it takes the place of the inputs or
  // of the weights, whichever has more room in either format.
  constexpr int stage_bytes_to_quantize() const {
    return std::max(kernel.tokens * step_bytes(), strips() * strip_bytes(32));
  }
};

}  // namespace anyfp4::core::jobs
