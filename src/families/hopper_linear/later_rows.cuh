// Quantizing x under the MMAs.
//
// With thousands of tokens a pass over all of x would take up to a seventh of the layer, while the
// GEMM leaves memory and two warps of each block idle. So the pass takes only the first rows, and
// those warps keep ahead of the tiles with the rest.
//
// Only running warps take tickets for rows, so none waits for a block that isn't resident.
#pragma once

#include "cuda/ptx/flags.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/stages/fp8_groups.cuh"
#include "families/hopper_linear/pipeline.cuh"
#include "format/fp8.h"

namespace anyfp4::core::hopper_linear {

// What a later row has in place of its scale. The pass clears it, and it stays zero until the row
// is there. A scale is a power of two or the static one, so an exponent or the sign says which.
// That leaves the mantissa free, and the last row's counts the tickets.
class RowMark {
 public:
  __device__ explicit RowMark(float word) : bits_(std::bit_cast<uint32_t>(word) & ~kMostTickets) {}

  __device__ static uint32_t of(float scale, const LaterRows& later) {
    return scale == later.static_scale ? kStatic : __float_as_uint(scale);
  }

  __device__ bool is_there() const { return bits_ != 0; }
  __device__ float scale(const LaterRows& later) const {
    return bits_ == kStatic ? later.static_scale : __uint_as_float(bits_);
  }

 private:
  static constexpr uint32_t kStatic = 1U << 31;

  const uint32_t bits_;
};

// Few warps are at it, so each has a whole row in flight, or as much as its registers hold.
template <typename T>
__device__ __forceinline__ float largest_in_row(const T* row, int columns) {
  constexpr int kBatch = 16;
  constexpr int kLoadColumns = 32 * 8;
  uint32_t pair = 0;
#pragma unroll 1
  for (int first = 0; first < columns; first += kBatch * kLoadColumns) {
    const auto* own = reinterpret_cast<const uint4*>(row + first) + threadIdx.x;
    const int left = columns - first - 8 * threadIdx.x;
    uint4 pieces[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) pieces[i] = i * kLoadColumns < left ? own[32 * i] : uint4{};
#pragma unroll
    for (const uint4& piece : pieces) pair = larger_magnitudes<T>(pair, piece);
  }
  return largest_in_warp<T>(pair);
}

// For a whole warp. It gives the same bits as cuda/quantize.cu.
template <typename T, int kBlock>
__device__ __forceinline__ void quantize_later_rows(const Params& params, Fp8Groups groups) {
  const LaterRows& later = params.later;
  const int columns = params.gemm.inputs;
  const auto row_bytes = static_cast<int>(params.gemm.x_stride);
  const auto x_of = [&](int row) { return static_cast<const T*>(later.x) + row * later.x_stride; };
  const auto take_ticket = [&] {
    return threadIdx.x == 0 ? atomicInc(later.marks + (params.tokens - 1), UINT_MAX) : 0;
  };
  const auto row_of = [&](uint32_t ticket) {
    return later.first + static_cast<int>(__shfl_sync(~0U, ticket, 0) & kMostTickets);
  };

  ptx::follow_previous_kernel();
  for (int row = row_of(take_ticket()), next; row < params.tokens; row = next) {
    const uint32_t ticket = take_ticket();
    const T* x = x_of(row);
    const float largest = largest_in_row(x, columns);
    ChunkOf<T> chunks[2];
    chunks[0].load(x, kChunkColumns * threadIdx.x, columns);
    next = row_of(ticket);
    if (next < params.tokens && ptx::elect()) ptx::prefetch_bytes(x_of(next), 2 * columns);

    const float scale = fp8_scale(largest, later.static_scale);
    const float inverse = inverse_of_fp8_scale(scale, later.static_scale, later.static_inverse);
    uint8_t* const out = ptx::offset_by(later.out, row, row_bytes);
#pragma unroll 1
    for (int first = 0; first < columns;) {
#pragma unroll
      for (int i = 0; i < 2; ++i, first += groups.kColumns) {
        chunks[1 - i].load(x, first + groups.kColumns + kChunkColumns * threadIdx.x, columns);
        groups.round<kBlock>(chunks[i], inverse);
        groups.store(out, first, row_bytes);
      }
    }
    // After store()'s __syncwarp(), the first lane vouches for all of the row.
    if (threadIdx.x == 0) {
      ptx::add_releasing(later.marks + row, RowMark::of(reported_fp8_scale(largest, scale), later));
    }
  }
}

// For the whole warp that is about to have TMA read them.
template <int kTokens>
__device__ __forceinline__ void wait_for_rows(const Params& params, const TokenTile& tile) {
  if (tile.first + tile.count <= params.later.first) return;
  for (bool there = false; !__all_sync(~0U, there);) {
    there = true;
#pragma unroll
    for (int first = 0; first < kTokens; first += 32) {
      const int token = min(first + static_cast<int>(threadIdx.x), tile.count - 1);
      there &= RowMark(ptx::load_relaxed(params.x_scales + tile.first + token)).is_there();
    }
  }
  ptx::fence_acquiring();
  __syncwarp();
  ptx::fence_async_proxy_global();
}

}  // namespace anyfp4::core::hopper_linear
