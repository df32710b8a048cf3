// A quicker end for the usual tile, where a warp has all of K for its two strips and the output has
// 16 bits. It finishes its sums in registers, and transposes them by itself, 32 tokens at a time.
#pragma once

#include "cuda/stages/block.cuh"
#include "cuda/stages/elements.cuh"

namespace anyfp4::core {

constexpr int kWarpOutputTokens = 32;
constexpr int kWarpOutputBytes = 2 * kStripRows * kWarpOutputTokens * 2;

// One factor for all tokens is folded into the rows' scales, which packing left room for. Weights
// in place were never packed, so theirs comes as this.
struct UnfoldedFactor {
  float value;
};

__device__ inline float factor_of(float factor, int /*token*/) { return factor; }
__device__ inline float factor_of(UnfoldedFactor factor, int /*token*/) { return factor.value; }
__device__ inline float factor_of(const float* factors, int token) { return factors[token]; }

// `finish` takes a thread's values of a strip's rows g and g + 8, and which of the two is wanted.
//
// In shared memory a row has 16 bytes from each lane of a quad. ldmatrix then picks rows so that a
// lane gets neighbouring columns of one token: eight, or four after a gate.
template <typename T, bool kGated, int kTokenTiles, typename Factors, typename Finish>
__device__ inline void store_strips(const Block& block, const float (&sums)[2][kTokenTiles][4],
                                    Factors factors, Finish finish) {
  constexpr int kOwn = kGated ? 4 : 8;
  constexpr bool kOneFactor = std::is_same_v<Factors, float>;
  const GemmStep& gemm = block.gemm;
  const uint32_t g = threadIdx.x / 4;
  const uint32_t t = threadIdx.x % 4;
  const int warp_row = block.row_warp * 2 * kStripRows;
  float scales[2][2];
  float bias[2][2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = warp_row + 8 * i + g;
    scales[i / 2][i % 2] = block.row_scales[row] * (kOneFactor ? factor_of(factors, 0) : 1);
    bias[i / 2][i % 2] = gemm.weights.bias != nullptr ? block.bias[row] : 0;
  }
  const uint32_t buffer = ptx::shared_address(block.storage) + block.warp * kWarpOutputBytes;
  const auto at = [&](uint32_t row, uint32_t lane) {
    return buffer + 64 * row + 16 * (lane ^ row / kOwn);
  };
  const uint32_t matrix = threadIdx.x / 8;
  const uint32_t read_row = threadIdx.x % 8 / 2 * kOwn + matrix % (kOwn / 2) * 2 + threadIdx.x % 2;
  const int column = (block.first_row + warp_row) / (kGated ? 2 : 1) + kOwn * t;
  const int tokens = column < gemm.outputs ? block.tile.count : 0;
  T* const out = ptx::opaque(static_cast<T*>(gemm.out) + column);
  const auto row_bytes = static_cast<uint32_t>(gemm.out_stride * sizeof(T));

#pragma unroll
  for (int first = 0; first < 8 * kTokenTiles; first += kWarpOutputTokens) {
    if (first >= block.tile.count) break;
    __syncwarp();  // The last slice has been read.
#pragma unroll
    for (int eight = 0; eight < kOwn / 2; ++eight) {
      const int s = kGated ? eight : eight / 2;
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto value = [&](int j) {
          const float factor = kOneFactor ? 1 : factor_of(factors, first + 8 * i + 2 * t + j);
          const float* own = sums[s][first / 8 + i];
          return finish(fmaf(own[j] * factor, scales[s][0], bias[s][0]),
                        fmaf(own[2 + j] * factor, scales[s][1], bias[s][1]), eight % 2);
        };
        pairs[i] = ptx::round_pair<T>(value(0), value(1));
      }
      ptx::store_shared(at(8 * eight + g, t), pairs);
    }
    __syncwarp();
    uint32_t v[kOwn / 2][4];
#pragma unroll
    for (int i = 0; i < kOwn / 2; ++i) {
      ptx::load_transposed(v[i], at(read_row, 8 / kOwn * i + matrix / (kOwn / 2)));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = first + g / 2 * 8 + 2 * i + g % 2;
      T* const to = ptx::offset_by(out, block.tile.first + token, row_bytes);
      if constexpr (kGated) {
        ptx::store_global(to, uint2{v[i / 2][i % 2 * 2], v[i / 2][i % 2 * 2 + 1]}, token < tokens);
      } else {
        ptx::store_global(to, uint4{v[i][0], v[i][1], v[i][2], v[i][3]}, token < tokens);
      }
    }
  }
}

__device__ inline bool finishes_by_warps(const GemmStep& gemm) {
  const bool aligned =
      (reinterpret_cast<uintptr_t>(gemm.out) | 2 * (gemm.out_stride | gemm.outputs)) % 16 == 0;
  if (gemm.searches()) return false;
  if (gemm.stage == Stage::kExpertsDown) return gemm.partials == Partials::kBf16;
  return aligned && !gemm.weights_on_input && gemm.out_scale == nullptr && !gemm.adapter.any() &&
         (!gemm.gated() || gemm.activation.has_formula());
}

template <typename T, int kTokenTiles, typename Factors>
__device__ inline void finish_by_warps(const Block& block, const float (&sums)[2][kTokenTiles][4],
                                       Factors factors) {
  const GemmStep& gemm = block.gemm;
  __syncthreads();  // The buffers take the place of the pipeline.
  if (gemm.activates && gemm.activation.is_plain()) {
    return store_strips<T, true>(block, sums, factors, [&](float gate, float up, int /*half*/) {
      return gemm.activation.plain(gate, up);
    });
  }
  if (gemm.gated()) {
    return store_strips<T, true>(block, sums, factors, [&](float gate, float up, int /*half*/) {
      return gemm.activation.formula(gate, up);
    });
  }
  if (gemm.activates) {
    return store_strips<T, false>(block, sums, factors, [](float upper, float lower, int half) {
      return Activation::relu2(half == 0 ? upper : lower);
    });
  }
  store_strips<T, false>(block, sums, factors, [](float upper, float lower, int half) {
    return half == 0 ? upper : lower;
  });
}

}  // namespace anyfp4::core
