// The GEMM of prefill.cuh with a tile of 192 tokens, so that a decoded weight feeds 24 MMAs and
// most experts need a tile less.
//
// The sums take three quarters of a thread's registers, and all else follows from that. Weights are
// decoded just before their MMAs, x passes through a ring of a few registers, and the addresses to
// copy from stay in shared memory.
//
// A turn is 64 columns. That is long enough to hide a load from L2, so x has only two stages, and
// the weights have three.
#pragma once

#include "cuda/stages/block.cuh"
#include "cuda/stages/dequantize.cuh"
#include "cuda/stages/epilogue.cuh"
#include "cuda/stages/input_pipe.cuh"
#include "cuda/stages/with_constant.cuh"
#include "families/portable/kernels.h"
#include "families/portable/next_wave.cuh"

namespace anyfp4::core::portable {

// How many reads of x a warp has in flight. It must divide a turn's, which are four times `reads`.
__device__ constexpr int reads_in_ring(int reads) {
  if (reads % 3 == 0) return 3;
#if __CUDA_ARCH__ >= 900
  return std::min(reads, 4);
#else
  return 2;  // With four, ptxas spills.
#endif
}

// A thread's copies. Its entries of the table lie at fixed distances from where its x goes, so one
// register finds them all.
template <typename T, int kBlock>
class WideCopies {
  static constexpr int kTileBytes = TiledLayout::tile_bytes(kBlock);
  static constexpr int kPassTokens = WideLayout::kThreads / 8;
  static constexpr int kPassBytes = kPassTokens * kInputRowBytes;
  static constexpr int kPasses = WideLayout::kTokens / kPassTokens;
  static constexpr int kWeightsEntry = kPasses / 2;  // Each one before it has two rows of x.
  static_assert((kWeightsEntry + 1) * kPassBytes == WideLayout::kTableBytes);

 public:
  // Each half of a warp copies one of its two strips. A strip past the last one repeats it.
  __device__ WideCopies(const Block& block, uint32_t shared_x, uint32_t shared_weights)
      : to_(ptx::opaque(shared_x + swizzled<kInputRowBytes>(block.thread / 8, block.thread % 8))),
        columns_left_(ptx::opaque(block.gemm.inputs - block.thread % 8 * 8)) {
    const Packed& weights = block.gemm.weights;
    const Geometry geometry{weights.geometry.rows, weights.geometry.columns, kBlock};
    const uint32_t half = threadIdx.x / 16;
    const uint32_t own = threadIdx.x % 16 * 16;
    const int row = min((block.first_strip(2) + half) * kStripRows, geometry.rows - kStripRows);
    const uint8_t* strip =
        weights.expert_data(block.tile.expert) + TiledLayout::tile_offset(geometry, row, 0);
    entry(kWeightsEntry) = {reinterpret_cast<uint64_t>(strip + own),
                            shared_weights + half * kWeightTileBytes + own};
  }

  // Comes before copy_inputs().
  __device__ void find_inputs(const Block& block) const {
    const auto rows = block.x_rows<kPasses>(block.thread / 8, kPassTokens);
    const auto address = [&](int pass) {
      return reinterpret_cast<uint64_t>(static_cast<const T*>(block.gemm.x) +
                                        rows[pass] * block.gemm.x_stride + block.thread % 8 * 8);
    };
#pragma unroll
    for (int i = 0; i < kWeightsEntry; ++i) entry(i) = {address(2 * i), address(2 * i + 1)};
  }

  __device__ void copy_weights(uint32_t stage, uint32_t turn, bool enabled) const {
    const ulonglong2 ends = entry(kWeightsEntry);
    const auto* from = reinterpret_cast<const uint8_t*>(ends.x + uint64_t{turn} * kTileBytes);
#pragma unroll
    for (int at = 0; at < kTileBytes; at += 256) {
      const bool inside = at + 256 <= kTileBytes || at + threadIdx.x % 16 * 16 < kTileBytes;
      ptx::copy_async<16>(static_cast<uint32_t>(ends.y) + stage + at, from + at, enabled && inside);
    }
  }

  // A *part* is 64 tokens. Zeros follow a row's end.
  __device__ void copy_inputs(uint32_t stage, int turn, int part, int tokens) const {
    const ulonglong2 rows = entry(part);
#pragma unroll
    for (int pass = 2 * part; pass < 2 * part + 2; ++pass) {
      const uint64_t from =
          (pass % 2 == 0 ? rows.x : rows.y) + static_cast<uint32_t>(turn) * kInputRowBytes;
      ptx::copy_async<16>(to_ + stage + pass * kPassBytes, reinterpret_cast<const void*>(from),
                          pass * kPassTokens < tokens, turn * 64 < columns_left_);
    }
  }

  __device__ void copy_inputs(uint32_t stage, int turn, int tokens) const {
#pragma unroll
    for (int part = 0; part < kWeightsEntry; ++part) copy_inputs(stage, turn, part, tokens);
  }

 private:
  __device__ ulonglong2& entry(int index) const {
    return *static_cast<ulonglong2*>(
        __cvta_shared_to_generic(to_ + WideLayout::kPipelineBytes + index * kPassBytes));
  }

  const uint32_t to_;
  const int columns_left_;
};

// A lane's share of both of its warp's strips, a chunk at a time.
template <typename T, int kBlock>
class WideOperands {
  using Scales = std::conditional_t<kBlock == 16, uint32_t, uint16_t>;

 public:
  __device__ WideOperands(uint32_t shared, ScaleCode code)
      : codes_(ptx::opaque(shared + threadIdx.x / 16 * kWeightTileBytes +
                           TiledLayout::chunk_in_tile(threadIdx.x % 16, 0))),
        scales_(ptx::opaque(shared + TiledLayout::kTileCodeBytes +
                            threadIdx.x / 4 * 2 * sizeof(Scales))),
        decode_scales_(code) {}

  __device__ void read(uint32_t stage, int chunk) {
    ptx::load_matrices(words_, (codes_ ^ 16 * chunk) + stage);
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      bytes_[s] =
          ptx::load_shared<Scales>(scales_ + stage + s * kWeightTileBytes + chunk * sizeof(Scales));
    }
  }

  // The A operands for a half of the chunk.
  __device__ void decode(int half, uint32_t (&a)[2][4]) const {
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      uint32_t upper[4];
      uint32_t lower[4];
      place_codes<T>(words_[2 * s], upper);
      place_codes<T>(words_[2 * s + 1], lower);
      scale_operand<T>(a[s], &upper[2 * half], &lower[2 * half],
                       decode_scales_(bytes_[s], 16 * half / kBlock));
    }
  }

 private:
  const uint32_t codes_;
  const uint32_t scales_;
  const ScaleDecoder<T, TiledLayout> decode_scales_;
  uint32_t words_[4];  // [strip][row g, row g + 8]
  uint32_t bytes_[2];  // of each strip's scales
};

template <typename T, int kBlock, int kIndex>
__global__ void __maxnreg__(kKernels[kIndex].registers)
    wide_prefill(const __grid_constant__ BlockParams params) {
  static constexpr Kernel kKernel = kKernels[kIndex];
  constexpr Launch kLaunch{&kKernel, kKernel.row_warps, kKernel.k_warps};
  constexpr uint32_t kInputBytes = WideLayout::kInputBytes;
  constexpr uint32_t kWeightBytes = WideLayout::kWeightBytes;
  static_assert(kKernel.tokens == WideLayout::kTokens && kLaunch.threads() == WideLayout::kThreads);
  static_assert(shared_bytes(Loop::kWidePrefill, kLaunch, kKernel.tokens) <= kPortableSharedBytes);
  extern __shared__ __align__(128) uint8_t shared[];

  Block block(params, TiledLayout{}, kLaunch, shared);
  if (block.empty()) return;
  const uint32_t shared_x = ptx::shared_address(block.storage);
  const uint32_t shared_weights = shared_x + 2 * (kInputBytes + block.row_warp * kWeightTileBytes);
  const Geometry geometry = block.gemm.weights.geometry;
  const ScaleCode code = block.gemm.weights.scale_code;
  const int turns = geometry.columns >> 6;
  const int tokens = __shfl_sync(~0U, block.tile.count, 0);

  const WideCopies<T, kBlock> copies(block, shared_x, shared_weights);
  copies.copy_weights(0, 0, true);
  copies.copy_weights(kWeightBytes, 1, turns > 1);
  copies.find_inputs(block);
  const InputReads<kInputRowBytes> inputs(shared_x);
  WideOperands<T, kBlock> weights(shared_weights, code);
  block.wait_for_input();
  copies.copy_inputs(0, 0, tokens);
  ptx::commit_copies();
  prefetch_for_next_wave<kBlock>(params, kLaunch.rows(), block.thread);
  // If the tile waits for the epilogue in registers, Blackwell's ptxas may spill in every loop.
  auto& kept_tile = *reinterpret_cast<TokenTile*>(block.storage + WideLayout::kTileOffset);
  if (block.thread == 0) kept_tile = block.tile;
  ptx::wait_for_copies<0>();
  __syncthreads();

  float sums[2][kKernel.tokens / 8][4] = {};
  const auto main_loop = [&]<int kWidth>() {
    // A *group* is 16 tokens x 16 columns: one read of x, and four MMAs. The last may be a half.
    constexpr int kGroups = ceil_div(kWidth, 16);  // to each 16 columns
    constexpr int kRing = reads_in_ring(kGroups);
    uint32_t x_stage = 0;
    uint32_t spent_x = kInputBytes;
    uint32_t weight_stage = 0;
    uint32_t spent_weights = 2 * kWeightBytes;
    uint32_t a[2][4];
    uint32_t b[kRing][4];
    weights.read(0, 0);
#pragma unroll
    for (int i = 0; i < kRing; ++i) ptx::load_matrices(b[i], inputs.address(0, 0, i));
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) {
        // Among the MMAs, since just after the barrier no warp would have any to issue.
        if (const int part = i - kGroups / 2; part >= 0 && 64 * part < kWidth) {
          copies.copy_inputs(spent_x, turn + 1, part, kWidth);
          if (64 * (part + 1) >= kWidth) ptx::commit_copies();
        }
        if (i == 5 * kGroups / 2) {
          copies.copy_weights(spent_weights, turn + 2, turn + 2 < turns);
          ptx::commit_copies();
        }
        if (i % kGroups == 0) weights.decode(i / kGroups % 2, a);
        if (i == 3 * kGroups / 2) weights.read(weight_stage, 1);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const uint32_t* x = &b[i % kRing][j % 2 * 2];
          const int eight = i % kGroups * 2 + j % 2;
          if (8 * eight < kWidth) ptx::mma<T>(sums[j / 2][eight], a[j / 2], x[0], x[1]);
        }

        const int next = (i + kRing) % (4 * kGroups);
        if (next == 0) {
          // After the barrier the next stages have arrived, and all that is still needed of these
          // is in registers. The newest weights are for the turn after next.
          ptx::wait_for_copies<1>();
          ptx::sync_block();
          spent_x = x_stage;
          x_stage ^= kInputBytes;
          spent_weights = weight_stage;
          weight_stage = weight_stage == 2 * kWeightBytes ? 0 : weight_stage + kWeightBytes;
          weights.read(weight_stage, 0);
        }
        // The predicate is always true, but it ties the read to these registers. Left to itself,
        // ptxas holds all of the tile's x at once, and spills.
        ptx::load_matrices_if(b[i % kRing], inputs.address(x_stage, next / kGroups, next % kGroups),
                              params.group > 0);
      }
    }
  };
  if (__all_sync(~0U, block.first_strip(2) * kStripRows >= geometry.rows)) {
    // A warp with no rows only copies, and leaves its scheduler to the other.
#pragma unroll 1
    for (int turn = 1; turn <= turns; ++turn) {
      copies.copy_inputs(turn % 2 * kInputBytes, turn, tokens);
      ptx::commit_copies();
      ptx::wait_for_copies<0>();
      ptx::sync_block();
    }
  } else if (tokens <= 96) {
    with_constant<kWidthStep, 96, kWidthStep>(tokens, main_loop);
  } else {
    with_constant<112, kKernel.tokens, kWideWidthStep>(tokens, main_loop);
  }
  ptx::wait_for_copies<0>();  // The last turn filled a stage with zeros.

  block.tile = kept_tile;
  finish_block<T, 1, slice_tokens(kLaunch, WideLayout::kPipelineBytes)>(block, sums,
                                                                        sums_factor(code));
}

}  // namespace anyfp4::core::portable
