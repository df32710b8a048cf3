// How a consumer warp rounds a row of the intermediate to FP8, as cuda/quantize.cu would.
//
// A row's scale needs all of its up jobs, so this is a job of its own between the GEMMs. Its rows
// come from L2 through the ring, while the job before is still being multiplied.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "families/hopper_experts/params.h"
#include "format/fp8.h"

namespace anyfp4::core::hopper_experts {

template <typename T>
__device__ inline float largest_in_row(uint32_t row, uint32_t bytes) {
  ptx::Pair<T> pair = ptx::as_pair<T>(0);
#pragma unroll 4
  for (uint32_t at = 16 * threadIdx.x; at < bytes; at += 16 * 32) {
    const auto piece = ptx::load_shared<uint4>(row + at);
    const auto larger = [](uint32_t a, uint32_t b) {
      return __hmax2_nan(__habs2(ptx::as_pair<T>(a)), __habs2(ptx::as_pair<T>(b)));
    };
    pair = __hmax2_nan(pair, __hmax2_nan(larger(piece.x, piece.y), larger(piece.z, piece.w)));
  }
  const float own = __hmax_nan(pair.x, pair.y);
  // Magnitudes are ordered as their bits are.
  return __uint_as_float(__reduce_max_sync(~0U, __float_as_uint(own)));
}

// Seen as 16 pieces of 8 columns, a group in the order of pack/fp8_order.h is its transpose, so
// ldmatrix gives lane l the group's word l. For blocks of 16, lanes l and l ^ 4 then trade halves.
template <typename T, int kBlock>
__device__ inline void quantize_row(const Quantizing& step, int64_t index, uint32_t row,
                                    uint32_t zeros) {
  constexpr uint32_t kGroupBytes = 2 * kFp8GroupColumns;
  const float largest = largest_in_row<T>(row, step.row_bytes);
  const float scale = fp8_scale(largest, step.static_scale);
  const float inverse = __frcp_rn(scale);
  const uint32_t lane = threadIdx.x;
  if (lane == 0) step.scales[index] = reported_fp8_scale(largest, scale);

  uint8_t* const out = step.rows + index * step.row_bytes;
  const uint32_t piece = lane / 16 * 16 + lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2;
  const uint32_t trade = lane / 4 % 2 == 0 ? 0x5410 : 0x3276;
#pragma unroll 4
  for (uint32_t first = 0; first < step.row_bytes; first += 2 * kGroupBytes) {
    uint32_t pairs[4];
    const uint32_t at = first + 16 * piece;
    ptx::load_transposed(pairs, at < step.row_bytes ? row + at : zeros);
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const auto value = [&](int byte) {
        const ptx::Pair<T> pair = ptx::as_pair<T>(pairs[2 * group + byte / 2]);
        return static_cast<float>(byte % 2 == 0 ? pair.x : pair.y) * inverse;
      };
      uint32_t word = ptx::round_to_fp8(value(0), value(1), value(2), value(3));
      if constexpr (kBlock == 16) word = __byte_perm(word, __shfl_xor_sync(~0U, word, 4), trade);
      if (group == 0 || first + kGroupBytes < step.row_bytes) {
        reinterpret_cast<uint32_t*>(out + first / 2)[32 * group + lane] = word;
      }
    }
  }

  // The second half is dead, and would cost its writing to memory.
  const auto start = reinterpret_cast<uintptr_t>(out);
  const uintptr_t dead = round_up(start + round_up(step.row_bytes / 2, 128U), uintptr_t{128});
#pragma unroll 1
  for (uintptr_t line = dead + 128 * lane; line + 128 <= start + step.row_bytes; line += 128 * 32) {
    ptx::discard_line(reinterpret_cast<const void*>(line));
  }
}

}  // namespace anyfp4::core::hopper_experts
