// The parameters of Hopper's linear kernels, and their entry points.
#pragma once

#include <cuda.h>

#include "families/hopper_linear/kernels.h"
#include "layer/steps.h"

namespace anyfp4::core::hopper_linear {

// The rows of x that the GEMM quantizes for itself.
struct LaterRows {
  int first;  // the count of tokens, if there are none
  float static_scale;
  float static_inverse;
  const void* x;
  int64_t x_stride;
  uint8_t* out;
  uint32_t* marks;  // in place of their scales
};

// The blocks take the work in turn, in the order of BlockParams.
struct Params {
  std::array<CUtensorMap, 2> weights;  // a box is a stage of a wide block, and of a narrow one
  // Unless x is ragged: [steps][tokens][128 bytes], and a box is a stage, swizzled. The second is
  // for a tile that isn't full, since a row of zeros takes several times as long as a real one.
  // In a pair, the first has half of the tokens.
  std::array<CUtensorMap, 2> x;
  CUtensorMap out;  // a box is a warpgroup's rows for `stored_tokens` tokens, swizzled

  // The first loads need only these, which are one line of the constant cache.
  uint64_t cache_policy;                 // for the weights
  std::array<GroupDivisor, 2> divisors;  // for a whole group and for a short one
  int tokens;
  uint32_t tiles;
  uint32_t group;       // of tiles
  uint32_t row_blocks;  // or pairs of them
  int wide_blocks;      // of rows; the rest are narrow
  int steps;            // along K
  int split_bits;       // log2 of the blocks in a cluster
  int stored_tokens;
  bool paired;
  bool ragged;
  bool in_boxes;  // the output
  bool activates;

  alignas(64) HeadStart head_start;  // unless the quantizing pass has it
  Gemm gemm;
  Activation activation;
  const float* x_scales;  // in FP8, one for each token
  LaterRows later;
  uint32_t one = 1;  // that the compiler can't know
};

constexpr int kMapsBytes = 5 * sizeof(CUtensorMap);

// So many blocks prefetch a head start, with a thread for each run.
constexpr int kPrefetchingBlocks = 32;

// Threads copy a narrower tile out sooner than TMA would start to.
constexpr bool stores_by_tma(int tile_tokens) { return tile_tokens > 64; }

// In shared memory, the distance between the steps of a tile's x: whole periods of the swizzle.
constexpr uint32_t step_bytes(int tokens) { return (tokens + 7) / 8U * 8 * kInputRowBytes; }

template <int kBlock>
const void* entry(size_t row, Dtype dtype);

}  // namespace anyfp4::core::hopper_linear
