// How a consumer warp rounds a row of the intermediate to FP8, as cuda/quantize.cu would.
#pragma once

#include "cuda/jobs/params.h"
#include "cuda/jobs/row_pieces.cuh"
#include "format/fp8.h"

namespace anyfp4::core::hopper_experts {

// A group is 16 runs of 8 columns, and ldmatrix gives each lane one word of it in the order of
// pack/fp8_order.h. For blocks of 32 that is a column of four runs, so it transposes. For blocks of
// 16 it is a pair of columns from two runs.
template <typename T, int kBlock, int kBatch>
__device__ inline void round_to_fp8(const jobs::Quantizing& step, uint32_t index, uint32_t row,
                                    uint32_t zeros) {
  using jobs::kPieceBytes;
  const float largest = jobs::largest_in_row<T, kBatch>(row, step.row_bytes, zeros);
  const float scale = fp8_scale(largest, step.static_scale);
  // Any other scale is a power of two.
  const float inverse = scale == step.static_scale
                            ? step.static_inverse
                            : __uint_as_float((254U << 23) - __float_as_uint(scale));
  const uint32_t lane = threadIdx.x;
  if (lane == 0) step.scales[index] = reported_fp8_scale(largest, scale);

  uint8_t* const out = ptx::offset_by(step.rows, index, step.row_bytes);
  const uint32_t matrix = lane / 8 % 2;
  const uint32_t run = lane / 16 * 16 + (kBlock == 16 ? lane % 8 * 2 + matrix
                                                      : lane % 8 / 2 * 4 + 2 * matrix + lane % 2);
  const uint32_t place = kBlock == 16 ? fp8_offset(lane / 8, lane % 4, lane / 4 % 2) : 4 * lane;
#pragma unroll 1
  for (uint32_t first = 0; first < step.row_bytes; first += kBatch * kPieceBytes) {
    uint32_t pairs[kBatch][4];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t at = first + i * kPieceBytes + 16 * run;
      (kBlock == 16 ? ptx::load_matrices : ptx::load_transposed)(
          pairs[i], at < step.row_bytes ? row + at : zeros);
    }
    uint32_t words[2 * kBatch];
#pragma unroll
    for (int group = 0; group < 2 * kBatch; ++group) {
      const auto value = [&](int byte) {
        const int pair = kBlock == 16 ? byte % 2 : byte / 2;
        const int half = kBlock == 16 ? byte / 2 : byte % 2;
        return ptx::half_of<T>(pairs[group / 2][group % 2 * 2 + pair], half) * inverse;
      };
      words[group] = ptx::round_to_fp8(value(0), value(1), value(2), value(3));
    }
    uint8_t* const to = ptx::opaque(out + (first / 2 + place));
    const uint32_t left = step.row_bytes - first;
#pragma unroll
    for (int group = 0; group < 2 * kBatch; ++group) {
      ptx::store_global(to + group * kFp8GroupColumns, words[group],
                        group * kPieceBytes / 2 < left);
    }
  }

  // The second half is dead, and would cost its writing to memory.
  const auto start = reinterpret_cast<uintptr_t>(out);
  ptx::discard_whole_lines(start + round_up(step.row_bytes / 2, 128U), start + step.row_bytes);
}

template <int kBlock>
struct Fp8Rows {
  static constexpr int kMostPieces = 3;

  template <typename T, int kBatch>
  __device__ static void round_row(const jobs::Quantizing& step, uint32_t index, uint32_t row,
                                   uint32_t zeros) {
    round_to_fp8<T, kBlock, kBatch>(step, index, row, zeros);
  }
};

}  // namespace anyfp4::core::hopper_experts
