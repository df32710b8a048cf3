// The pipelined GEMM for many tokens.
//
// Weights are the MMA's A operand. A warp owns a few strips and *all* of the tile's tokens, so each
// weight is decoded once per block and feeds up to sixteen MMAs. Rows of x are gathered by
// cp.async, unpermuted, and read with ldmatrix; the packed layout does the permuting.
//
// A stage is 64 columns for each of the k_warps. More than one of those is for layers too small to
// fill the GPU otherwise. Operands are fetched 16 columns ahead into a second set of registers,
// across the end of a stage too, so the MMAs of a stage's last 16 columns cover its one barrier.
// In FP8 all those counts of columns are doubled.
//
// A tile of 128 tokens has no room for two sets of x: ptxas would move the loads down to where they
// are needed. There each register is refilled as soon as its MMAs have been issued.
#pragma once

#include "cuda/stages/block.cuh"
#include "cuda/stages/epilogue.cuh"
#include "cuda/stages/input_pipe.cuh"
#include "cuda/stages/operands.cuh"
#include "cuda/stages/params.cuh"
#include "cuda/stages/weight_pipe.cuh"
#include "cuda/stages/with_constant.cuh"
#include "families/portable/kernels.h"

namespace anyfp4::core::portable {

template <typename T, typename L, int kBlock, int kIndex>
__global__ void __maxnreg__(kKernels[kIndex].registers)
    prefill(const __grid_constant__ BlockParams params) {
  static constexpr Kernel kKernel = kKernels[kIndex];
  constexpr Launch kLaunch{&kKernel, kKernel.row_warps, kKernel.k_warps};
  constexpr int kStrips = kKernel.strips;
  constexpr int kStages = kKernel.stages;
  constexpr int kTokens = kKernel.tokens;
  constexpr int kSplits = kKernel.k_warps;
  constexpr int kSets = kTokens > 96 ? 1 : 2;  // of registers for x
  constexpr int kTiles = step_columns(kKernel) / 64;
  using In = std::conditional_t<kKernel.is_fp8(), Fp8, T>;
  using Weights = WeightPipe<L, kBlock, kStrips, kTiles, kTokens <= 16>;
  // A stage is [k_warps][x, then each warp's strips].
  constexpr int kInputBytes = kTokens * kInputRowBytes;
  constexpr int kPipelineBytes = prefill_pipeline_bytes(kLaunch);
  constexpr int kStageBytes = kPipelineBytes / kStages;
  static_assert(shared_bytes(Loop::kPrefill, kLaunch, kTokens) <= kPortableSharedBytes);
  static_assert(kStageBytes / kSplits % 128 == 0, "the swizzle needs rows of x on whole bank rows");
  extern __shared__ __align__(128) uint8_t shared[];

  const Block block(params, L{}, kLaunch, shared);
  if (block.empty()) return;
  const int split = block.k_warp;
  const uint32_t shared_x = ptx::shared_address(block.storage) + split * (kStageBytes / kSplits);
  const uint32_t shared_weights =
      shared_x + kInputBytes + block.row_warp * kStrips * Weights::kStripBytes;
  const int turns = ceil_div(block.gemm.inputs, kSplits * step_columns(kKernel));
  const auto step_of = [&](int turn) { return turn * kSplits + split; };
  const ScaleCode code = block.gemm.weights.scale_code;

  const Weights weight_pipe(block.gemm.weights, block.tile.expert, block.first_strip(kStrips),
                            shared_weights);
#pragma unroll
  for (int turn = 0; turn < kStages - 1; ++turn) {
    weight_pipe.copy(turn * kStageBytes, kTiles * step_of(turn), turn < turns);
  }
  const InputPipe<In, kInputRowBytes, kTokens, kKernel.row_warps * 32> input_pipe(
      block, kKernel.is_fp8() ? block.gemm.x_stride : block.gemm.inputs, shared_x);
  auto* table = reinterpret_cast<uint2*>(block.storage - kFp8TableBytes);
  if constexpr (kKernel.is_fp8()) {
#pragma unroll
    for (int first = 0; first < 256; first += kLaunch.threads()) {
      table[first + block.thread] = fp8_magnitudes(code, first + block.thread);
    }
  }
  const Operands<In, kBlock, L, kWeightTileBytes> operands(shared_weights,
                                                           ptx::shared_address(table), code);
  if (kTokens <= 32 && block.warp == 0) fetch_params(params);
  block.wait_for_input();
#pragma unroll
  for (int turn = 0; turn < kStages - 1; ++turn) {
    input_pipe.copy(turn * kStageBytes, step_of(turn));
    ptx::commit_copies();
  }
  const auto factors = [&] {
    if constexpr (kKernel.is_fp8()) {
      return block.token_factors<kTokens>(fp8_sums_factor(code));
    } else if constexpr (L::kLayout == Layout::kBlackwell) {
      return UnfoldedFactor{sums_factor(code)};
    } else {
      return sums_factor(code);
    }
  }();

  float sums[kStrips][kTokens / 8][4] = {};
  const auto main_loop = [&]<int kWidth>() {
    // The MMAs run one step behind the fetches, so the very first multiply zeros.
    uint32_t a[2][kStrips][4] = {};
    uint32_t b[kSets][kWidth / 16][4] = {};
    const auto mma = [&](int set, int s, int eight) {
      const uint32_t* x = &b[set % kSets][eight / 2][eight % 2 * 2];
      ptx::mma<In>(sums[s][eight], a[set][s], x[0], x[1]);
    };
    const auto multiply = [&](int set) {
#pragma unroll
      for (int i = 0; i < kWidth / 8 * kStrips; ++i) mma(set, i % kStrips, i / kStrips);
    };

    uint32_t stage = 0;
    uint32_t spent = (kStages - 1) * kStageBytes;
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      // After the barrier this stage has arrived, and all that is still needed of the last one is
      // in registers, so it can be refilled.
      ptx::wait_for_copies<kStages - 2>();
      __syncthreads();
      std::array strips = {operands, operands};
      static_assert(kStrips == 2);
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        if constexpr (kKernel.is_fp8()) strips[s].read_scales(stage + s * Weights::kStripBytes);
        strips[s].read(stage + s * Weights::kStripBytes, step_of(turn));
      }
      const int ahead = turn + kStages - 1;
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const auto copy_and_decode = [&] {
          constexpr int kFirst = kSets == 1 && kWidth > 32 ? 1 : 0;  // of the steps that copy
          if (step == kFirst) weight_pipe.copy(spent, kTiles * step_of(ahead), ahead < turns);
          if (step == kFirst + (kWidth > 32 ? 1 : 0)) {
            input_pipe.template copy<kWidth>(spent, step_of(ahead));
            ptx::commit_copies();
          }
#pragma unroll
          for (int s = 0; s < kStrips; ++s) strips[s].decode(step, a[step % 2][s]);
        };
        if constexpr (kSets == 2) {
          input_pipe.read(stage, step, b[step % 2]);
          copy_and_decode();
          multiply(1 - step % 2);
        } else {
#pragma unroll
          for (int token = 0; token < kWidth; token += 32) {
#pragma unroll
            for (int i = 0; i < 4 * kStrips; ++i) mma(1 - step % 2, i / 4, token / 8 + i % 4);
#pragma unroll
            for (int i = token / 16; i < token / 16 + 2; ++i)
              input_pipe.read(stage, step, i, b[0][i]);
            if (token == kWidth / 64 * 32) copy_and_decode();
          }
        }
      }
      spent = stage;
      stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
    }
    multiply(1);
  };
  // An expert's last tile is seldom full. Predicates would save little: an MMA that one turns off
  // keeps its place in the schedule.
  with_constant<std::min(kTokens, int{kWidthStep}), kTokens, kWidthStep>(
      __shfl_sync(~0U, block.tile.count, 0), main_loop);
  ptx::wait_for_copies<0>();  // The last turns filled their stages with zeros.

  finish_block<T, kSplits, slice_tokens(kLaunch, kPipelineBytes)>(block, sums, factors);
}

}  // namespace anyfp4::core::portable
