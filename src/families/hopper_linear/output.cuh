// How a consumer warpgroup gets its sums out.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/stages/epilogue.cuh"
#include "cuda/stages/input_pipe.cuh"
#include "cuda/stages/operands.cuh"
#include "families/hopper_linear/later_rows.cuh"
#include "families/hopper_linear/pipeline.cuh"

namespace anyfp4::core::hopper_linear {

// A thread's part of its team's header. It is loaded before the main loop and stored after it. A
// lean tile has no registers for it, so there it waits in its place in shared memory.
template <int kIndex>
class HeaderPart {
  static constexpr int kTokens = kKernels[kIndex].tokens;
  static constexpr bool kFp8 = kKernels[kIndex].is_fp8();
  static constexpr bool kQuantizes = can_quantize(kKernels[kIndex]);
  static constexpr bool kLean = is_lean(kKernels[kIndex]);
  static constexpr int kScales = ceil_div(kTokens, 128);

 public:
  // The first 64 threads take a row's scale, and the others its bias. It waits for the previous
  // kernel, so that as little as possible is left to do after that.
  __device__ HeaderPart(const Params& params, const Team& team) {
    const Packed& weights = params.gemm.weights;
    const int row = team.first_row + team.thread % kWarpgroupRows;
    const float* values = team.thread < kWarpgroupRows ? weights.row_scales : weights.bias;
    const bool present = values != nullptr && row < weights.geometry.rows;
    if constexpr (kLean) {
      ptx::copy_async<4>(ptx::shared_address(team.row_scales + team.thread),
                         present ? values + row : weights.row_scales, true, present);
    } else if (present) {
      value_ = values[row];
    }
    ptx::follow_previous_kernel();
#pragma unroll
    for (int i = 0; i < kScales && kFp8; ++i) {
      if constexpr (kLean) {
        ptx::copy_async<4>(ptx::shared_address(team.slots + team.thread + 128 * i),
                           scale_of(params, team, i));
      } else {
        x_scales_[i] = load_scale(params, team, i);
      }
    }
    if constexpr (kLean) ptx::commit_copies();
  }

  // Returns the factors of the tokens' sums. In FP8 they take the place of the slots.
  __device__ auto store(const Params& params, const Team& team) const {
    const ScaleCode code = params.gemm.weights.scale_code;
    if constexpr (kLean) ptx::wait_for_copies<0>();
    const float value = kLean ? team.row_scales[team.thread] : value_;
    // The biases follow the scales. At 16 bits, these take in the tokens' one factor.
    team.row_scales[team.thread] =
        value * (!kFp8 && team.thread < kWarpgroupRows ? sums_factor(code) : 1);
    if constexpr (kFp8) {
      auto* factors = reinterpret_cast<float*>(team.slots);
#pragma unroll
      for (int i = 0; i < kScales; ++i) {
        const int token = team.thread + 128 * i;
        float scale = kLean ? factors[token] : x_scales_[i];
        if (kQuantizes && team.tile.first >= params.later.first) {
          // A row that was late has come through the ring since.
          if (!RowMark(scale).is_there()) scale = load_scale(params, team, i);
          scale = RowMark(scale).scale(params.later);
        }
        if (token < kTokens) factors[token] = scale * fp8_sums_factor(code);
      }
      return static_cast<const float*>(__builtin_assume_aligned(factors, 16));
    } else {
      return 1.0F;
    }
  }

 private:
  __device__ static const float* scale_of(const Params& params, const Team& team, int i) {
    return params.x_scales + team.tile.first + min(team.thread + 128 * i, team.tile.count - 1);
  }

  __device__ static float load_scale(const Params& params, const Team& team, int i) {
    const float* scale = scale_of(params, team, i);
    return kQuantizes ? ptx::load_relaxed(scale) : *scale;
  }

  float value_ = 0;
  float x_scales_[kScales];
};

// A thread takes 16 bytes of a token's row at a time.
template <typename T, int kTokens, int kRowBytes>
__device__ inline void copy_box_out(const Gemm& gemm, const Team& team, uint32_t box) {
  constexpr uint32_t kPieces = kRowBytes / 16;
  constexpr int kPassTokens = 128 / kPieces;
  const int own = team.thread / kPieces;
  const uint32_t piece = team.thread % kPieces;
  const int column = team.first_row / (128 / kRowBytes) + 8 * piece;
  const int room = column < gemm.outputs ? team.tile.count - own : 0;
  T* const out = static_cast<T*>(gemm.out) + (team.tile.first + own) * gemm.out_stride + column;
  uint4 pieces[ceil_div(kTokens, kPassTokens)];
#pragma unroll
  for (int token = 0; token < kTokens; token += kPassTokens) {
    pieces[token / kPassTokens] =
        ptx::load_shared<uint4>(box + swizzled<kRowBytes>(own, piece) + token * kRowBytes);
  }
#pragma unroll
  for (int token = 0; token < kTokens; token += kPassTokens) {
    ptx::store_global(out + token * gemm.out_stride, pieces[token / kPassTokens], token < room);
  }
}

// A tile, in boxes. A wide one goes through TMA. All SMs finish their tiles at about the same time,
// and ordinary stores would then hold the tensor cores up for as long as L2 takes over the burst.
// With a gate, a token's row is half as long, and is swizzled as such.
template <typename T, int kTokens, int kBoxes, bool kGated, typename Factors>
__device__ inline void store_as_boxes(const Params& params, const Team& team, int warpgroup,
                                      const float (&sums)[kTokens / 8][4], Factors factors) {
  constexpr int kBoxTokens = std::min(kTokens, int{WgmmaLayout::kBoxTokens});
  constexpr int kRowBytes = kGated ? 64 : 128;
  const uint32_t lane = team.thread % 32;
  const uint32_t warp = team.thread / 32;
  const uint32_t row = warp * kStripRows + lane / 4;
  const float scales[2] = {team.row_scales[row], team.row_scales[row + 8]};
  const float bias[2] = {team.bias[row], team.bias[row + 8]};
  const uint32_t own = kGated
                           ? swizzled<kRowBytes>(lane, warp)
                           : swizzled<kRowBytes>(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
#pragma unroll
  for (int index = 0; index < kTokens / kBoxTokens; ++index) {
    const int first = index * kBoxTokens;
    if (first >= team.tile.count) break;
    const uint32_t box = ptx::shared_address(team.storage) + index % kBoxes * kBoxTokens * 128;
#pragma unroll
    for (int token = first; token < first + kBoxTokens; token += kGated ? 32 : 16) {
      // A block of a cluster has only a share of the tokens.
      if (!stores_by_tma(kTokens) && token == 32 && team.tile.count <= 32) break;
      uint32_t pairs[4];
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const int eight = min(token / 8 + (kGated ? m : m / 2), kTokens / 8 - 1);
        const auto sum = [&](int half, int j) {
          const float factor = factor_of(factors, 8 * eight + 2 * (lane % 4) + j);
          return fmaf(sums[eight][2 * half + j] * factor, scales[half], bias[half]);
        };
        const auto finish = [&](int j) {
          return kGated ? params.activation.formula(sum(0, j), sum(1, j)) : sum(m % 2, j);
        };
        pairs[m] = ptx::round_pair<T>(finish(0), finish(1));
      }
      ptx::store_transposed(box + own + (token - first) * kRowBytes, pairs);
    }
    if constexpr (!stores_by_tma(kTokens)) {
      ptx::sync_warpgroup(warpgroup);
      return copy_box_out<T, kTokens, kRowBytes>(params.gemm, team, box);
    }
    ptx::fence_async_proxy();
    if constexpr (kBoxes * kBoxTokens < kTokens) {
      // The next box takes the place of the oldest.
      const bool reuses = index >= kBoxes - 1 && first + kBoxTokens < kTokens;
      if (reuses && team.thread == 0) ptx::wait_for_stores<kBoxes - 2>();
    }
    ptx::sync_warpgroup(warpgroup);
    if (team.thread != 0) continue;
#pragma unroll 1
    for (int token = 0; token < min(kBoxTokens, team.tile.count - first);
         token += params.stored_tokens) {
      ptx::store_box(&params.out, team.first_row / (kGated ? 2 : 1),
                     team.tile.first + first + token, box + token * kRowBytes);
    }
    ptx::commit_stores();
  }
}

// For an output that TMA can't reach, and for the rarer activations. A thread keeps to four
// columns.
template <typename T, typename Factors>
__device__ inline void store_rows(const Params& params, const Team& team, const Sums& sums,
                                  int first_token, Factors factors) {
  const Gemm& gemm = params.gemm;
  const bool gated = params.activates && params.activation.gated();
  const int quad_bits = gated ? 3 : 4;
  const int quad = team.thread & ((1 << quad_bits) - 1);
  const int row = gated ? gated_row(4 * quad, false) : 4 * quad;
  const int column = (gated ? team.first_row / 2 : team.first_row) + 4 * quad;
  const int room = gemm.outputs - column;
  if (room <= 0) return;
  const RowQuad<1> rows(team, gemm.weights, sums, row);
  T* const out = static_cast<T*>(gemm.out) + column;
  const bool whole = takes_quads(out, gemm.out_stride, room);
  const int tokens = min(sums.tokens, team.tile.count - first_token);
#pragma unroll 1
  for (int token = team.thread >> quad_bits; token < tokens; token += 128 >> quad_bits) {
    const float factor = factor_of(factors, first_token + token);
    Quad y = rows(token, factor);
    if (params.activates) {
      const Quad up = RowQuad<1>(team, gemm.weights, sums, gated ? row + 8 : row)(token, factor);
      params.activation.visit([&](auto activate) {
#pragma unroll
        for (int i = 0; i < 4; ++i) y[i] = activate(y[i], up[i]);
      });
    }
    store_some(out + (team.tile.first + first_token + token) * gemm.out_stride, y, whole, room);
  }
}

template <typename T, int kSlice, int kBoxes, int kIndex>
__device__ inline void finish_tile(const Params& params, const Team& team, int warpgroup,
                                   const HeaderPart<kIndex>& header,
                                   const float (&sums)[kKernels[kIndex].tokens / 8][4]) {
  constexpr int kTokens = kKernels[kIndex].tokens;
  // Either way out, a barrier has followed the last tile's reads of the header.
  const auto factors = header.store(params, team);
  if (stores_by_tma(kTokens) && team.thread == 0) ptx::wait_for_stores();
  ptx::sync_warpgroup(warpgroup);  // The last tile, or the inbox, has left the boxes.
  if (params.in_boxes) {
    if (params.activates) {
      return store_as_boxes<T, kTokens, kBoxes, true>(params, team, warpgroup, sums, factors);
    }
    return store_as_boxes<T, kTokens, kBoxes, false>(params, team, warpgroup, sums, factors);
  }
  const Sums staged(team, 1, kSlice);
#pragma unroll 1
  for (int first_token = 0; first_token < team.tile.count; first_token += kSlice) {
    staged.put_slice<kSlice>(0, first_token, team.thread / 32 * kStripRows, sums);
    ptx::sync_warpgroup(warpgroup);
    store_rows<T>(params, team, staged, first_token, factors);
    ptx::sync_warpgroup(warpgroup);
  }
}

}  // namespace anyfp4::core::hopper_linear
