// The prefill GEMM with the widest tile that a warp's registers hold.
//
// Decoding costs a warp the same however many tokens it serves, so a wider tile pays less for it.
// The sums take 176 registers; with 192, ptxas spills. Beside prefill.cuh, the rest is cut to fit:
//  - A warp decodes 32 columns, and then runs through the tokens, 16 at a time, as far as the tile
//    goes. So one main loop serves every width.
//  - x has two stages. Weights come from further away, and have a deeper ring of their own.
#pragma once

#include "cuda/stages/block.cuh"
#include "cuda/stages/epilogue.cuh"
#include "cuda/stages/input_pipe.cuh"
#include "cuda/stages/operands.cuh"
#include "cuda/stages/weight_pipe.cuh"
#include "families/portable/kernels.h"

namespace anyfp4::core::portable {

// An InputPipe in half the registers: four lanes share a row, and copy two pieces of it each.
template <typename T, int kTokens>
class WideInputPipe {
  static constexpr int kPasses = ceil_div(kTokens, kWidePassTokens);
  static constexpr int kHalf = kInputRowBytes / 2 / sizeof(T);

 public:
  __device__ WideInputPipe(const Block& block, uint32_t shared) {
    const uint32_t lane = threadIdx.x;
    const uint32_t piece = lane % 4;
    // Neighbouring quads take rows four apart, which the swizzle sends to opposite halves.
    const uint32_t token = 8 * block.row_warp + lane / 8 + lane / 4 % 2 * 4;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      rows_[pass] = ptx::opaque(block.input_row<T>(token + pass * kWidePassTokens) + 8 * piece);
    }
    elements_left_ = ptx::opaque(block.gemm.inputs - 8 * piece);
    to_ = ptx::opaque(shared + swizzled<kInputRowBytes>(token, piece));
    read_ = ptx::opaque(shared + swizzled<kInputRowBytes>(lane % 8 + lane / 16 * 8, lane / 8 % 2));
  }

  // In whole passes, whose missing tokens repeat the last.
  __device__ void copy(uint32_t stage_offset, int step, int tokens) const {
    const int element = step * 2 * kHalf;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int first = pass * kWidePassTokens;
      const T* from = rows_[pass] + static_cast<uint32_t>(element);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ptx::copy_async<16>(((to_ + stage_offset) ^ 64 * half) + first * kInputRowBytes,
                            from + half * kHalf, first < tokens,
                            element + half * kHalf < elements_left_);
      }
    }
  }

  // The B operands of one MMA's columns, for 16 tokens.
  __device__ void read(uint32_t stage_offset, int mma, int first_token, uint32_t (&b)[4]) const {
    ptx::load_matrices(b, ((read_ + stage_offset) ^ 32 * mma) + first_token * kInputRowBytes);
  }

 private:
  const T* rows_[kPasses];
  uint32_t to_;
  uint32_t read_;
  int elements_left_;
};

template <typename T, typename L, int kBlock, int kIndex>
__global__ void __maxnreg__(kKernels[kIndex].registers)
    wide(const __grid_constant__ BlockParams params) {
  static constexpr Kernel kKernel = kKernels[kIndex];
  constexpr Launch kLaunch{&kKernel, kKernel.row_warps};
  constexpr int kStrips = kKernel.strips;
  constexpr int kStages = kKernel.stages;
  constexpr int kTokens = kKernel.tokens;
  using Weights = WeightPipe<L, kBlock, kStrips, 1, false>;
  constexpr int kInputBytes = wide_input_bytes(kKernel);
  constexpr int kWarpBytes = kStrips * Weights::kStripBytes;
  static_assert(shared_bytes(Loop::kWide, kLaunch, kTokens) <= kPortableSharedBytes);
  static_assert(kStrips == 2 && kLaunch.threads() == 4 * kWidePassTokens);
  extern __shared__ __align__(128) uint8_t shared[];

  const Block block(params, L{}, kLaunch, shared);
  if (block.empty()) return;
  const uint32_t shared_x = ptx::shared_address(block.storage);
  const uint32_t shared_weights = shared_x + 2 * kInputBytes + block.row_warp * kWarpBytes;
  const auto input_stage = [](uint32_t turn) { return turn % 2 * kInputBytes; };
  const auto weight_stage = [](uint32_t turn) {
    return turn % kStages * kKernel.row_warps * kWarpBytes;
  };
  const int turns = ceil_div(block.gemm.inputs, step_columns(kKernel));
  __builtin_assume(turns > 0);
  // The reductions put these in uniform registers. A warp past the last row only copies, and leaves
  // its tensor core to its neighbour.
  const int tokens = __reduce_max_sync(~0U, block.tile.count);
  const bool has_rows = block.first_strip(kStrips) * kStripRows < block.gemm.rows();
  const int width = __reduce_max_sync(~0U, has_rows ? tokens : 0);
  const ScaleCode code = block.gemm.weights.scale_code;

  // Copies are committed in the order in which they are needed: x for the next turn, and then the
  // weights that are furthest ahead. A turn waits for all but the latter.
  const Weights weight_pipe(block.gemm.weights, block.tile.expert, block.first_strip(kStrips),
                            shared_weights);
#pragma unroll
  for (int turn = 0; turn < kStages - 1; ++turn) {
    weight_pipe.copy(weight_stage(turn), turn, turn < turns);
    if (turn == 0) ptx::commit_copies();
  }
  const WideInputPipe<T, kTokens> input_pipe(block, shared_x);
  const Operands<T, kBlock, L, kWeightTileBytes> operands(shared_weights, 0, code);
  block.wait_for_input();
  input_pipe.copy(0, 0, tokens);
  ptx::commit_copies();
  ptx::commit_copies();
  ptx::wait_for_copies<2>();
  __syncwarp();  // The first weights came through all the lanes.

  float sums[kStrips][kTokens / 8][4] = {};
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn) {
    std::array strips = {operands, operands};
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      strips[s].read(weight_stage(turn) + s * Weights::kStripBytes, turn);
    }
    // After the barrier this turn's x and the next one's weights have arrived, and the last turn's
    // stages can be refilled.
    ptx::wait_for_copies<1>();
    __syncthreads();
    input_pipe.copy(input_stage(turn + 1), turn + 1, tokens);
    ptx::commit_copies();
    const int ahead = turn + kStages - 1;
    weight_pipe.copy(weight_stage(ahead), ahead, ahead < turns);
    ptx::commit_copies();
    if (width == 0) continue;

#pragma unroll
    for (int step = 0; step < 4; step += 2) {
      uint32_t a[2][kStrips][4];
      uint32_t b[2][4];
      input_pipe.read(input_stage(turn), step, 0, b[0]);
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) strips[i % 2].decode(step + i / 2, a[i / 2][i % 2]);
#pragma unroll
      for (int token = 0; token < kTokens; token += kFineWidthStep) {
        if (token > 0 && (token % kWidthStep == 0 || token > kCoarseWidths) && token >= width)
          break;
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          // The other step's operands: for these tokens, and then for the next.
          if (const int next = token + k * kFineWidthStep; next < kTokens) {
            input_pipe.read(input_stage(turn), step + 1 - k, next, b[1 - k]);
          }
#pragma unroll
          for (int i = 0; i < 2 * kStrips; ++i) {
            ptx::mma<T>(sums[i % 2][token / 8 + i / 2], a[k][i % 2], b[k][i / 2 * 2],
                        b[k][i / 2 * 2 + 1]);
          }
        }
      }
    }
  }
  ptx::wait_for_copies<0>();  // The last turn filled its stage with zeros.

  static_assert(sums_bytes(kLaunch, kWidePassTokens) <= wide_pipeline_bytes(kLaunch));
  finish_block<T, 1, kWidePassTokens>(block, sums, sums_factor(code));
}

}  // namespace anyfp4::core::portable
