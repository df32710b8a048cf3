// The pipelined GEMM for many tokens.
//
// Weights are the MMA's A operand. A warp owns a few strips and *all* of the tile's tokens, so each
// weight is decoded once per block and feeds up to sixteen MMAs. Rows of x are gathered by
// cp.async, unpermuted, and read with ldmatrix; the packed layout does the permuting.
//
// A stage is 64 columns for each of the k_warps. More than one of those is for layers too small to
// fill the GPU otherwise. Operands are fetched 16 columns ahead into a second set of registers,
// across the end of a stage too, so the MMAs of a stage's last 16 columns cover its one barrier.
#pragma once

#include "cuda/stages/block.cuh"
#include "cuda/stages/epilogue.cuh"
#include "cuda/stages/lane_tile.cuh"
#include "cuda/stages/weight_pipe.cuh"

namespace anyfp4::core::sm80 {

// Brings 64 columns of the tile's tokens through shared memory, with `kThreads` threads. A token's
// eight pieces of 16 bytes are XORed with its number, which spreads ldmatrix over all banks.
template <typename T, int kTokens, int kThreads>
class InputPipe {
  static constexpr int kTokensPerPass = kThreads / 8;
  static constexpr int kPasses = ceil_div(kTokens, kTokensPerPass);

 public:
  __device__ InputPipe(const Block& block, uint32_t shared) {
    const uint32_t thread = block.row_warp * 32 + threadIdx.x;
    const uint32_t piece = thread % 8;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = thread / 8 + pass * kTokensPerPass;
      rows_[pass] = ptx::opaque(block.input_row<T>(token) + 8 * piece);
    }
    tokens_left_ = ptx::opaque(block.tile.count - thread / 8);
    columns_left_ = ptx::opaque(block.gemm.inputs - 8 * piece);
    to_ = ptx::opaque(shared + offset(thread / 8, piece));
    const uint32_t lane = threadIdx.x;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      read_[step] = ptx::opaque(shared + offset(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
    }
  }

  // Missing tokens are never copied. They give junk that nothing stores.
  __device__ void copy(uint32_t stage_offset, int tile) const {
    const int column = tile * kPrefillStepColumns;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int first_token = pass * kTokensPerPass;
      // With four tokens to a pass, every other one needs the other half of the swizzle.
      const uint32_t to = (to_ ^ first_token % 8 * 16) + first_token * kInputRowBytes;
      ptx::copy_async<16>(to + stage_offset, rows_[pass] + static_cast<uint32_t>(column),
                          first_token < tokens_left_, column < columns_left_);
    }
  }

  // The B operands of all tokens for 16 columns: b[i] holds tokens 16 i to 16 i + 15.
  __device__ void read(uint32_t stage_offset, int step, uint32_t (&b)[kTokens / 16][4]) const {
#pragma unroll
    for (int i = 0; i < kTokens / 16; ++i) {
      ptx::load_matrices(b[i], read_[step] + stage_offset + 16 * i * kInputRowBytes);
    }
  }

 private:
  __device__ static uint32_t offset(uint32_t token, uint32_t piece) {
    return token * kInputRowBytes + (piece ^ token % 8) * 16;
  }

  const T* rows_[kPasses];
  uint32_t to_;
  uint32_t read_[4];
  int tokens_left_;
  int columns_left_;
};

template <typename T, typename L, int kBlock, int kIndex>
__global__ void __maxnreg__(kKernels[kIndex].registers)
    prefill(const __grid_constant__ GemmParams params) {
  static constexpr Kernel kKernel = kKernels[kIndex];
  constexpr Launch kLaunch{&kKernel, kKernel.row_warps, kKernel.k_warps};
  constexpr int kStrips = kKernel.strips;
  constexpr int kStages = kKernel.stages;
  constexpr int kTokens = kKernel.tokens;
  constexpr int kSplits = kKernel.k_warps;
  // A stage is [k_warps][x, then each warp's strips].
  constexpr int kInputBytes = kTokens * kInputRowBytes;
  constexpr int kStageBytes = pipeline_bytes(kLaunch, kTokens) / kStages;
  static_assert(shared_bytes(kLaunch, kTokens) <= kPortableSharedBytes);
  static_assert(kStageBytes / kSplits % 128 == 0, "the swizzle needs rows of x on whole bank rows");
  extern __shared__ __align__(128) uint8_t shared[];

  const Block block(params, kLaunch, shared);
  if (block.empty()) return;
  const int split = block.k_warp;
  const int warp_row = block.row_warp * kStrips * kStripRows;
  const uint32_t shared_x = ptx::shared_address(block.storage) + split * (kStageBytes / kSplits);
  const uint32_t shared_weights =
      shared_x + kInputBytes + block.row_warp * kStrips * kWeightTileBytes;
  const int turns = ceil_div(block.gemm.inputs, kSplits * kPrefillStepColumns);
  const auto tile_of = [&](int turn) { return turn * kSplits + split; };

  const WeightPipe<L, kBlock, kStrips, 1> weight_pipe(block.gemm.weights, block.tile.expert,
                                                      block.first_strip(kStrips), shared_weights);
#pragma unroll
  for (int turn = 0; turn < kStages - 1; ++turn) {
    weight_pipe.copy(turn * kStageBytes, tile_of(turn), turn < turns);
  }
  const InputPipe<T, kTokens, kKernel.row_warps * 32> input_pipe(block, shared_x);
  const typename LaneTile<L, kBlock>::Addresses addresses(shared_weights);
  const ScaleDecoder<T, L> decode_scales(block.gemm.weights.scale_code);
  block.wait_for_input();
#pragma unroll
  for (int turn = 0; turn < kStages - 1; ++turn) {
    input_pipe.copy(turn * kStageBytes, tile_of(turn));
    ptx::commit_copies();
  }

  // The MMAs run one step behind the fetches, so the very first multiply zeros.
  uint32_t a[2][kStrips][4] = {};
  uint32_t b[2][kTokens / 16][4] = {};
  float sums[kStrips][kTokens / 8][4] = {};
  const auto multiply = [&](int set) {
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) {
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        ptx::mma<T>(sums[s][i], a[set][s], b[set][i / 2][i % 2 * 2], b[set][i / 2][i % 2 * 2 + 1]);
      }
    }
  };

  uint32_t stage = 0;
  uint32_t spent = (kStages - 1) * kStageBytes;
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn) {
    // After the barrier this stage has arrived, and all that is still needed of the last one is in
    // registers, so it can be refilled.
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
    LaneTile<L, kBlock> tiles[kStrips];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      tiles[s].read(addresses, stage + s * kWeightTileBytes, tile_of(turn));
    }
    const int ahead = turn + kStages - 1;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      input_pipe.read(stage, step, b[step % 2]);
      if (step == 0) weight_pipe.copy(spent, tile_of(ahead), ahead < turns);
      if (step == (kTokens > 32 ? 1 : 0)) {
        input_pipe.copy(spent, tile_of(ahead));
        ptx::commit_copies();
      }
#pragma unroll
      for (int s = 0; s < kStrips; ++s) tiles[s].decode(step, decode_scales, a[step % 2][s]);
      multiply(1 - step % 2);
    }
    spent = stage;
    stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
  }
  multiply(1);
  ptx::wait_for_copies<0>();  // The last turns filled their stages with zeros.

  constexpr int kSlice = slice_tokens(kLaunch, kTokens);
  static_assert(kSlice % 8 == 0);
  const Sums staged(block, kSplits, kSlice);
#pragma unroll 1
  for (int first_token = 0; first_token < block.tile.count; first_token += kSlice) {
    __syncthreads();  // The sums take the place of the pipeline, or of the last slice.
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      staged.put_slice<kSlice>(split, first_token, warp_row + s * kStripRows, sums[s]);
    }
    __syncthreads();
    finish_tokens<T, kSplits>(block, staged, first_token,
                              sums_factor(block.gemm.weights.scale_code));
  }
}

}  // namespace anyfp4::core::sm80
