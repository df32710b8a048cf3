// The end of every GEMM tile. Warps put their FP32 sums in shared memory, and their team then adds
// up the parts of K in a fixed order, applies scales, bias and activation, and stores whole rows.
// Going through shared memory turns the MMA's layout into coalesced stores, and keeps this code
// out of the unrolled loops.
#pragma once

#include "cuda/stages/block.cuh"
#include "cuda/stages/elements.cuh"
#include "cuda/stages/warp_output.cuh"

namespace anyfp4::core {

struct Sums {
  float* data;
  int splits;  // parts of K
  int tokens;
  int stride;

  __device__ Sums(const Team& team, int splits, int tokens)
      : data(reinterpret_cast<float*>(team.storage)),
        splits(splits),
        tokens(tokens),
        stride(sums_stride(team.rows)) {}

  __device__ float* at(int split, int token, int row) const {
    return data + (split * tokens + token) * stride + row;
  }

  // One MMA's 16 rows x 8 tokens.
  __device__ void put(int split, int first_token, int first_row, const float (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = first_token + threadIdx.x % 4 * 2 + i % 2;
      if (token < tokens) *at(split, token, first_row + threadIdx.x / 4 + i / 2 * 8) = sums[i];
    }
  }

  // Of a strip's sums for a whole tile, the kSlice tokens from `first_token` on. Registers can't be
  // indexed at run time, so every slice has its own stores.
  template <int kSlice, int kTokenTiles>
  __device__ void put_slice(int split, int first_token, int first_row,
                            const float (&sums)[kTokenTiles][4]) const {
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      if (8 * i / kSlice * kSlice == first_token) put(split, 8 * i % kSlice, first_row, sums[i]);
    }
  }
};

// Stands for a number of parts of K that is known only at run time.
constexpr int kAnySplits = 0;

// Four neighbouring rows, which a thread finishes for one token after another.
template <int kSplits>
class RowQuad {
 public:
  __device__ RowQuad(const Team& team, const Packed& weights, const Sums& sums, int row)
      : sums_(sums),
        row_(row),
        scales_(load_quad(team.row_scales + row)),
        bias_(weights.bias != nullptr ? load_quad(team.bias + row) : Quad{}) {}

  __device__ Quad operator()(int token, float factor) const {
    Quad total = load_quad(sums_.at(0, token, row_));
#pragma unroll 8
    for (int split = 1; split < (kSplits == kAnySplits ? sums_.splits : kSplits); ++split) {
      const Quad part = load_quad(sums_.at(split, token, row_));
#pragma unroll
      for (int i = 0; i < 4; ++i) total[i] += part[i];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) total[i] = fmaf(total[i] * factor, scales_[i], bias_[i]);
    return total;
  }

 private:
  const Sums& sums_;
  int row_;
  Quad scales_;
  Quad bias_;
};

// An expert's width is a multiple of 16, so the adapter's quads are whole and aligned.
template <typename T>
__device__ inline Quad activate_adapted(const GemmStep& gemm, int out_row, int column, Quad gate,
                                        Quad up) {
  const int64_t row = gemm.adapter_row(out_row);
  if (const auto* addend = static_cast<const T*>(gemm.adapter.addend); addend && row >= 0) {
    addend += row * gemm.rows() + column;
    const Quad to_gate = load_quad(addend);
    const Quad to_up = load_quad(addend + (gemm.gated() ? gemm.outputs : 0));
#pragma unroll
    for (int i = 0; i < 4; ++i) gate[i] += to_gate[i], up[i] += to_up[i];
  }
  gemm.activation.visit([&](auto activate) {
#pragma unroll
    for (int i = 0; i < 4; ++i) up[i] = activate(gate[i], up[i]);
  });
  if (auto* intermediate = static_cast<T*>(gemm.adapter.intermediate); intermediate && row >= 0) {
    store_quad(intermediate + row * gemm.outputs + column, up);
  }
  return up;
}

// Finishes the tile's tokens from `first_token` on, as many as `sums` holds. Their sums are first
// multiplied by `factors`: one number, or an array with one for each of the tile's tokens.
template <typename T, int kSplits, typename Factors>
__device__ inline void finish_tokens(const Block& block, const Sums& sums, int first_token,
                                     Factors factors) {
  const GemmStep& gemm = block.gemm;
  const bool gated = gemm.gated();
  // A thread keeps to four columns. The block's rows are a power of two, to spare divisions here.
  const int quad_bits = 31 - __clz(block.rows) - (gated ? 3 : 2);
  const int quad = block.thread & ((1 << quad_bits) - 1);
  const int row = gated ? gated_row(4 * quad, false) : 4 * quad;
  const int column = (gated ? block.first_row / 2 : block.first_row) + 4 * quad;
  const int own_token = block.thread >> quad_bits;
  const int token_step = block.threads >> quad_bits;
  const int tokens = min(sums.tokens, block.tile.count - first_token);
  if (column >= gemm.outputs || own_token >= tokens) return;
  const RowQuad<kSplits> rows(block, gemm.weights, sums, row);

  // Each case has its own loop, free of branches. Only large tiles, which never split K, give a
  // thread enough tokens to overlap.
  const auto for_each_token = [&]<typename Out>(Out* out, auto finish) {
#pragma unroll(kSplits == 1 ? 4 : 1)
    for (int token = own_token; token < tokens; token += token_step) {
      const int out_row = block.row_of(first_token + token);
      finish(token, out_row, factor_of(factors, first_token + token),
             out + column + out_row * gemm.out_stride);
    }
  };
  T* const out = static_cast<T*>(gemm.out);
  const int room = gemm.outputs - column;
  const bool whole = takes_quads(out + column, gemm.out_stride, room);

  // A down GEMM's rows of BF16 are stored as a linear layer's are.
  if (gemm.stage == Stage::kExpertsDown && gemm.partials == Partials::kFp32) {
    for_each_token(static_cast<float*>(gemm.out), [&](int token, int, float factor, float* to) {
      store_quad(to, rows(token, factor));
    });
  } else if (gemm.activates) {
    const RowQuad<kSplits> up_rows(block, gemm.weights, sums, gated ? row + 8 : row);
    const Quad out_scale =
        gemm.out_scale != nullptr
            ? load_quad(gemm.out_scale + int64_t{block.tile.expert} * gemm.outputs + column)
            : Quad{1, 1, 1, 1};
    // A GEMM is linear, so a weight on its input can wait until here.
    const auto weighted = [&](float factor, int out_row) {
      return gemm.weights_on_input ? factor * gemm.routing.input_weight(gemm.slot(out_row))
                                   : factor;
    };
    const auto store = [&](T* to, Quad y) {
#pragma unroll
      for (int i = 0; i < 4; ++i) y[i] *= out_scale[i];
      store_some(to, y, whole, room);
    };
    // This case is rare, so it gets the least code.
    if (gemm.adapter.any()) {
#pragma unroll 1
      for (int token = own_token; token < tokens; token += token_step) {
        const int out_row = block.row_of(first_token + token);
        const float factor = weighted(factor_of(factors, first_token + token), out_row);
        store(out + column + out_row * gemm.out_stride,
              activate_adapted<T>(gemm, out_row, column, rows(token, factor),
                                  up_rows(token, factor)));
      }
      return;
    }
    gemm.activation.visit([&](auto activate) {
      for_each_token(out, [&](int token, int out_row, float factor, T* to) {
        factor = weighted(factor, out_row);
        const Quad gate = rows(token, factor);
        Quad y = up_rows(token, factor);
#pragma unroll
        for (int i = 0; i < 4; ++i) y[i] = activate(gate[i], y[i]);
        store(to, y);
      });
    });
  } else if (whole) {
    for_each_token(
        out, [&](int token, int, float factor, T* to) { store_quad(to, rows(token, factor)); });
  } else {
    for_each_token(out, [&](int token, int, float factor, T* to) {
      store_singly(to, rows(token, factor), room);
    });
  }
}

// For a block whose warps each hold some strips' sums for all of its tokens, and whose copies have
// all landed.
template <typename T, int kSplits, int kSlice, int kStrips, int kTokenTiles, typename Factors>
__device__ inline void finish_block(const Block& block,
                                    const float (&sums)[kStrips][kTokenTiles][4], Factors factors) {
  static_assert(kSlice % 8 == 0);
  if constexpr (kSplits == 1 && kStrips == 2 && 8 * kTokenTiles % kWarpOutputTokens == 0) {
    if (finishes_by_warps(block.gemm)) return finish_by_warps<T>(block, sums, factors);
  }
  const Sums staged(block, kSplits, kSlice);
  const int warp_row = block.row_warp * kStrips * kStripRows;
#pragma unroll 1
  for (int first_token = 0; first_token < block.tile.count; first_token += kSlice) {
    __syncthreads();  // The sums take the place of the pipeline, or of the last slice.
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      staged.put_slice<kSlice>(block.k_warp, first_token, warp_row + s * kStripRows, sums[s]);
    }
    __syncthreads();
    finish_tokens<T, kSplits>(block, staged, first_token, factors);
  }
}

}  // namespace anyfp4::core
