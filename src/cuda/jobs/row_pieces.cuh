// How a consumer warp reads a row of the intermediate that it is to quantize.
//
// A row's scale needs all of its up jobs, so this is a job of its own between the GEMMs. Its rows
// come from L2 through the ring, while the job before is still being multiplied.
#pragma once

#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"
#include "pack/fp8_order.h"

namespace anyfp4::core::jobs {

// A warp reads a row in pieces of two groups. With so few warps, only the pieces of a batch hide
// each other's latency, so a batch has no branches, and pieces past the row's end are zeros.
constexpr uint32_t kPieceBytes = 4 * kFp8GroupColumns;

__device__ inline int pieces_to_a_batch(uint32_t row_bytes) {
  const uint32_t pieces = ceil_div(row_bytes, kPieceBytes);
  return pieces <= 2 || pieces == 4 ? 2 : 3;
}

template <typename T, int kBatch>
__device__ inline float largest_in_row(uint32_t row, uint32_t bytes, uint32_t zeros) {
  const auto larger = [](uint32_t a, uint32_t b) {
    return __hmax2_nan(__habs2(ptx::as_pair<T>(a)), __habs2(ptx::as_pair<T>(b)));
  };
  ptx::Pair<T> pair = ptx::as_pair<T>(0);
#pragma unroll 1
  for (uint32_t first = 0; first < bytes; first += kBatch * kPieceBytes) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t at = first + i * kPieceBytes + 16 * threadIdx.x;
      const auto piece = ptx::load_shared<uint4>(at < bytes ? row + at : zeros);
      pair = __hmax2_nan(pair, __hmax2_nan(larger(piece.x, piece.y), larger(piece.z, piece.w)));
    }
  }
  const float own = __hmax_nan(pair.x, pair.y);
  // Magnitudes are ordered as their bits are.
  return __uint_as_float(__reduce_max_sync(~0U, __float_as_uint(own)));
}

}  // namespace anyfp4::core::jobs
