// The sinks for a layer's output, and for the rows that a sum reads.
#pragma once

#include "cuda/ptx/hinted_stores.cuh"
#include "families/sm120_tiled/patch.cuh"
#include "layer/steps.h"

namespace anyfp4::core::sm120_tiled {

enum class Rows { kAligned, kAny, kAdded };

// A thread moves a piece of each sheet to its slot's row, or adds it to its token's.
template <typename Out, Rows kRows, int kPieces>
class RowSink {
  using Own = Patch<kPieces>;

 public:
  template <typename Job>
  __device__ RowSink(const GemmStep& step, const Job& job, Corner corner, uint32_t sheet,
                     uint64_t policy = 0)
      : sheet_(sheet), policy_(policy), stride_(step.out_stride) {
    const int token = threadIdx.x / kPieces;
    const int column = corner.column + threadIdx.x % kPieces * 8;
    columns_ = min(step.outputs - column, 8);
    tokens_ = columns_ > 0 ? corner.tokens - token : 0;
    token_at_ = job.token_at + corner.token + token;
    const uint32_t row = kRows == Rows::kAdded ? 0 : job.first + corner.token + token;
    out_ = ptx::opaque(static_cast<uint16_t*>(step.out) + (uint64_t{row} * stride_ + column));
  }

  __device__ __forceinline__ void store(const Own& patch, int token) const {
    uint4 pieces[kPieces];
    patch.template for_each_sheet<Out>(place(threadIdx.x), [&](int sheet) {
      pieces[sheet] =
          ptx::load_shared<uint4>(place(Own::number(threadIdx.x / kPieces, threadIdx.x % kPieces)));
    });
#pragma unroll
    for (int sheet = 0; sheet < kPieces; ++sheet, token += Own::kSheetTokens) {
      uint16_t* const to = ptx::offset_by(out_, stride_, 2 * row_of(token));
      if constexpr (kRows == Rows::kAligned) {
        ptx::store_global(to, pieces[sheet], token < tokens_);
      } else if constexpr (kRows == Rows::kAdded) {
        ptx::add_bf16(to, pieces[sheet], policy_, token < tokens_);
      } else if (token < tokens_) {
        store_anywhere(to, pieces[sheet], columns_);
      }
    }
  }

 private:
  // The swizzle puts a token's pieces in different banks.
  __device__ uint32_t place(uint32_t number) const {
    return sheet_ + 16 * (number ^ number / 8 % kPieces * (8 / kPieces));
  }

  __device__ uint32_t row_of(int token) const {
    return kRows == Rows::kAdded ? token_at_[token] : token;
  }

  __device__ static void store_anywhere(uint16_t* to, uint4 piece, int count) {
    if (count == 8 && reinterpret_cast<uintptr_t>(to) % 16 == 0) {
      return ptx::store_global(to, piece, true);
    }
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      to[i] = piece.x;
      piece = {__funnelshift_r(piece.x, piece.y, 16), __funnelshift_r(piece.y, piece.z, 16),
               __funnelshift_r(piece.z, piece.w, 16), piece.w >> 16};
    }
  }

  const uint32_t sheet_;
  const uint64_t policy_;  // of the additions
  const uint32_t stride_;
  int columns_;  // of the thread's pieces
  int tokens_;   // from its first on, like the next two
  const uint32_t* token_at_;
  uint16_t* out_;
};

// Straight from the registers: rows g and g + 8 side by side fill whole sectors.
class Fp32Sink {
 public:
  template <typename Job>
  __device__ Fp32Sink(const GemmStep& step, const Job& job, Corner corner)
      : stride_(step.out_stride), columns_(step.outputs - corner.column) {
    const int token = threadIdx.x % 4 * 2;
    const int column = job.k_part * step.outputs + corner.column + threadIdx.x / 4 * 2;
    const uint32_t row = job.first + corner.token + token;
    tokens_ = corner.tokens - token;
    out_ = ptx::opaque(static_cast<float*>(step.out) + (uint64_t{row} * stride_ + column));
  }

  __device__ __forceinline__ void store(const Patch<4>& patch, int token) const {
#pragma unroll
    for (int piece = 0; piece < 4; piece += 2) {
      const int column = 8 * piece;
      const int room = column < columns_ ? tokens_ : 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int own = token + i / 2 * 8 + i % 2;
        ptx::store_global(ptx::offset_by(out_, stride_, 4 * own) + column,
                          patch.values[i / 2][piece][i % 2], patch.values[i / 2][piece + 1][i % 2],
                          own < room);
      }
    }
  }

 private:
  const uint32_t stride_;
  const int columns_;
  int tokens_;  // from the thread's first on
  float* out_;
};

}  // namespace anyfp4::core::sm120_tiled
