// How the consumer warps round rows of the intermediate to FP8, as cuda/quantize.cu would.
//
// A row's scale needs all of its up jobs, so this is a job of its own between the GEMMs. Its rows
// come from L2 through the ring, while the job before is still being multiplied.
#pragma once

#include "cuda/jobs/shared.cuh"
#include "cuda/stages/row_chunks.cuh"
#include "format/fp8.h"
#include "pack/fp8_order.h"

namespace anyfp4::core::hopper_experts {

// A warp reads a row in pieces of two groups. With so few warps, only the pieces of a batch hide
// each other's latency, so a batch has no branches, and pieces past the row's end are zeros.
constexpr uint32_t kPieceBytes = 4 * kFp8GroupColumns;

__device__ inline int pieces_to_a_batch(uint32_t row_bytes) {
  const uint32_t pieces = ceil_div(row_bytes, kPieceBytes);
  return pieces <= 2 || pieces == 4 ? 2 : 3;
}

template <typename T, int kBatch>
__device__ inline float largest_in_row(uint32_t row, uint32_t bytes, uint32_t zeros) {
  uint32_t pair = 0;
#pragma unroll 1
  for (uint32_t first = 0; first < bytes; first += kBatch * kPieceBytes) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t at = first + i * kPieceBytes + 16 * threadIdx.x;
      pair = larger_magnitudes<T>(pair, ptx::load_shared<uint4>(at < bytes ? row + at : zeros));
    }
  }
  return largest_in_warp<T>(pair);
}

template <int kBlock>
class Fp8Rows {
 public:
  // The warps take the job's rows in turn.
  template <typename Config, typename StageRing>
  __device__ __forceinline__ static void run(const jobs::Params& params,
                                             const jobs::Shared<Config>& shared,
                                             const jobs::Job<Config>& job, int warp,
                                             StageRing& ring) {
    const jobs::Intermediate& step = params.intermediate;
    const uint32_t zeros = ptx::shared_address(&shared.rest.zeros);
    const int batch = pieces_to_a_batch(step.row_bytes);
    int in_stage = warp;
    int row = jobs::uniform(job.first) + warp;
    const int end = jobs::uniform(job.first + job.tokens);
    jobs::for_each_stage<Config>(ring, jobs::uniform(job.steps), [&](uint32_t stage) {
      constexpr int kWarps = Config::kDesign.kernel.warps();
#pragma unroll 1
      for (; in_stage < step.stage_rows && row < end; in_stage += kWarps, row += kWarps) {
        const uint32_t from = shared.rows_to_quantize(stage) + in_stage * step.row_bytes;
        with_constant<2, 3, 1>(batch, [&]<int kBatch>() {
          if (params.gemms[0].dtype == Dtype::kBf16) {
            round_row<Bf16, kBatch>(step, row, from, zeros);
          } else {
            round_row<Fp16, kBatch>(step, row, from, zeros);
          }
        });
      }
      in_stage -= step.stage_rows;
    });
  }

 private:
  // A group is 16 runs of 8 columns, and ldmatrix gives each lane one word of it in the order of
  // pack/fp8_order.h. For blocks of 32 that is a column of four runs, so it transposes. For blocks
  // of 16 it is a pair of columns from two runs.
  template <typename T, int kBatch>
  __device__ static void round_row(const jobs::Intermediate& step, uint32_t index, uint32_t row,
                                   uint32_t zeros) {
    const float largest = largest_in_row<T, kBatch>(row, step.row_bytes, zeros);
    const float scale = fp8_scale(largest, step.static_scale);
    const float inverse = inverse_of_fp8_scale(scale, step.static_scale, step.static_inverse);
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
};

}  // namespace anyfp4::core::hopper_experts
