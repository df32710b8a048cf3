// The entry points of Hopper's kernels, and their parameters.
#pragma once

#include <cuda.h>

#include "cuda/images.h"

namespace anyfp4::core {

// There is one block to an SM, and they take the work in turn, in the portable kernels' order.
struct WgmmaParams {
  CUtensorMap weights;  // a box is a stage
  // Unless x is gathered: [steps][tokens][128 bytes], and a box is a stage, swizzled. The second is
  // for a tile that isn't full, since a row of zeros takes several times as long as a real one.
  std::array<CUtensorMap, 2> x;
  CUtensorMap out;  // a box is a warpgroup's rows for `stored_tokens` tokens, swizzled
  GemmStep gemm;
  uint32_t group;  // of tiles
  uint32_t row_blocks;
  int wide_blocks;    // of rows; the rest are narrow
  int steps;          // along K
  int split_bits;     // log2 of the blocks in a cluster
  int stored_tokens;  // 0 unless this is a linear layer, whose output is aligned well enough
  bool gathers;       // an MoE's x, or one that isn't whole steps
};

// In shared memory, the distance between the steps of a tile's x: whole periods of the swizzle.
constexpr uint32_t step_bytes(int tokens) { return (tokens + 7) / 8U * 8 * kInputRowBytes; }

WgmmaParams wgmma_params(const Launch& launch, const GemmStep& step, int group);

// Only in builds for SM90.
template <int kBlock>
const GemmEntries& wgmma_entries(Dtype dtype);

}  // namespace anyfp4::core
