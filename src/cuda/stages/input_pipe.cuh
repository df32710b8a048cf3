// Brings the rows of a tile's tokens through shared memory, kRowBytes of each at a time.
#pragma once

#include "cuda/stages/block.cuh"

namespace anyfp4::core {

// Where a piece of 16 bytes lies in an array of such rows. The XOR spreads the eight rows that
// ldmatrix reads at once over all banks.
template <int kRowBytes>
__device__ inline uint32_t swizzled(uint32_t row, uint32_t piece) {
  return row * kRowBytes + (piece ^ row % 8 / (128 / kRowBytes)) * 16;
}

// Where a lane points ldmatrix for the B operands. An MMA takes 32 bytes of a row, whatever their
// type.
template <int kRowBytes>
class InputReads {
 public:
  static constexpr int kMmas = kRowBytes / 32;

  __device__ explicit InputReads(uint32_t shared) {
    const uint32_t lane = threadIdx.x;
#pragma unroll
    for (int mma = 0; mma < kMmas; ++mma) {
      first_[mma] = ptx::opaque(
          shared + swizzled<kRowBytes>(lane % 8 + lane / 16 * 8, 2 * mma + lane / 8 % 2));
    }
  }

  // For one MMA's columns, and tokens 16 i to 16 i + 15.
  __device__ uint32_t address(uint32_t stage_offset, int mma, int i) const {
    return first_[mma] + stage_offset + 16 * i * kRowBytes;
  }

 private:
  uint32_t first_[kMmas];
};

// kThreads threads copy.
template <typename T, int kRowBytes, int kTokens, int kThreads>
class InputPipe {
  static constexpr int kPieces = kRowBytes / 16;
  static constexpr int kPieceElements = 16 / sizeof(T);
  static constexpr int kTokensPerPass = kThreads / kPieces;
  static constexpr int kPasses = ceil_div(kTokens, kTokensPerPass);

 public:
  static constexpr int kMmas = InputReads<kRowBytes>::kMmas;

  // Zeros follow a row's `elements`.
  __device__ InputPipe(const Block& block, int elements, uint32_t shared) : reads_(shared) {
    const uint32_t thread = block.row_warp * 32 + threadIdx.x;
    const uint32_t piece = thread % kPieces;
    const auto rows = block.x_rows<kPasses>(thread / kPieces, kTokensPerPass);
    const T* const x = static_cast<const T*>(block.gemm.x) + kPieceElements * piece;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      rows_[pass] = ptx::opaque(x + rows[pass] * block.gemm.x_stride);
    }
    tokens_left_ = ptx::opaque(block.tile.count - thread / kPieces);
    elements_left_ = ptx::opaque(elements - kPieceElements * piece);
    to_ = ptx::opaque(shared + swizzled<kRowBytes>(thread / kPieces, piece));
  }

  // Missing tokens are never copied. They give junk that nothing stores.
  template <int kMostTokens = kTokens>
  __device__ void copy(uint32_t stage_offset, int step) const {
    const int element = step * kPieces * kPieceElements;
#pragma unroll
    for (int pass = 0; pass < ceil_div(kMostTokens, kTokensPerPass); ++pass) {
      const int first_token = pass * kTokensPerPass;
      // With four tokens to a pass, every other one needs the other half of the swizzle.
      const uint32_t to = (to_ ^ first_token % 8 * 16) + first_token * kRowBytes;
      ptx::copy_async<16>(to + stage_offset, rows_[pass] + static_cast<uint32_t>(element),
                          first_token < tokens_left_, element < elements_left_);
    }
  }

  __device__ void read(uint32_t stage_offset, int mma, int i, uint32_t (&b)[4]) const {
    ptx::load_matrices(b, reads_.address(stage_offset, mma, i));
  }

  template <int kSixteens>
  __device__ void read(uint32_t stage_offset, int mma, uint32_t (&b)[kSixteens][4]) const {
#pragma unroll
    for (int i = 0; i < kSixteens; ++i) read(stage_offset, mma, i, b[i]);
  }

 private:
  const InputReads<kRowBytes> reads_;
  const T* rows_[kPasses];
  uint32_t to_;
  int tokens_left_;
  int elements_left_;
};

}  // namespace anyfp4::core
