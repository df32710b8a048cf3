// The parameters of the persistent kernel.
#pragma once

#include <cuda.h>

#include "cuda/jobs/design.h"
#include "cuda/jobs/order.h"
#include "cuda/tensor_map.h"
#include "layer/steps.h"

namespace anyfp4::core::jobs {

// An expert's blocks of rows have `bands` each, and the first `wide_blocks` have some more.
struct JobGemm {
  constexpr int first_band(uint32_t row_block) const {
    return static_cast<int>(row_block * bands + std::min(row_block, wide_blocks) * more_bands);
  }

  // A box is a stage of a narrow block, and then of a wide one. For the Blackwell layout it is a
  // stage of a band's codes, and then of its scales.
  std::array<CUtensorMap, 2> weights;
  GemmStep step;
  uint32_t wide_blocks = 0;
  int bands = 0;
  int more_bands = 0;
  int steps = 0;               // along K
  Dtype dtype = Dtype::kBf16;  // of the call
};

// How the intermediate is written and, between the GEMMs, rounded: each row into its own start. For
// records the up jobs have done that or, in NVFP4, most of it, and `rows` are those of its wide
// scales.
struct Intermediate {
  uint8_t* rows = nullptr;
  uint32_t row_bytes = 0;
  int stage_rows = 0;
  float* scales = nullptr;
  float static_scale = 0;
  float static_inverse = 0;
  BlockScaling scaling{InputFormat::k16Bit, 0};
  uint8_t* records = nullptr;
  uint32_t record_count = 0;               // in a row
  uint64_t cache_policy = kEvictNormally;  // at any precision
};

// Down jobs weight their sums and add them to the layer's output, in place of a SumStep.
struct AtomicSum {
  bool enabled = false;
  bool weighted = false;
  float scale = 1;
  uint64_t cache_policy = 0;
};

// How a block learns whose weights the first jobs read; see head_start.cuh.
enum class FirstTiles : uint8_t {
  kUnknown,
  kOneToAnExpert,
  kOneToABusyExpert,  // by the ids
  kFromSort,
};

struct Params {
  std::array<JobGemm, 2> gemms;
  Intermediate intermediate;
  AtomicSum atomic_sum;
  JobOrder order;
  uint32_t* tickets = nullptr;
  FirstTiles first_tiles = FirstTiles::kUnknown;
  uint32_t head_bytes = 0;  // of each strip of a block's first job, to prefetch
  bool discards = false;    // a tile's intermediate, once it has been read

  // These are for a linear layer, whose blocks need no tickets.
  bool ragged = false;  // The output isn't whole, aligned pieces of 16 bytes.
  int k_parts = 1;
  LastWave last_wave;

  CUtensorMap rows;  // of the down GEMM's x, for Design::boxes_rows
};

}  // namespace anyfp4::core::jobs
