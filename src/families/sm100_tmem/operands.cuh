// From a stage in shared memory to a warp's part of its MMAs' operands in tensor memory.
//
// Weights go through registers even where they need no decoding. That is what lets any row meet any
// lane, so that a feature's gate and up rows end in one thread however they are stored.
#pragma once

#include "cuda/jobs/weight_copies.cuh"
#include "cuda/ptx/tcgen05.cuh"
#include "cuda/stages/input_pipe.cuh"
#include "cuda/stages/operands.cuh"

namespace anyfp4::core::sm100_tmem {

// A step has four MMAs, whose operands lie in this order.
constexpr int kWeightScales = 4 * tensor_core::kWeightColumns;
constexpr int kInputScales = kWeightScales + 4 * tensor_core::kScaleColumns;
constexpr int operand_columns(const Kernel& kernel) {
  return kernel.quantizes() ? kInputScales + 4 * tensor_core::kScaleColumns : kWeightScales;
}

// One of a warp's strips, in runs of 16 columns.
template <typename Config>
using StripCells = uint32_t[operand_columns(Config::kDesign.kernel) / 16][8];

template <typename T, typename Config>
class DecodedStrip {
  using Memory = jobs::Shared<Config>;

 public:
  __device__ DecodedStrip(const Memory& shared, const Packed& weights, int warp, int strip)
      : weights_(ptx::shared_address(shared.weights[0][warp + strip * Memory::kKernel.row_warps]),
                 0, weights.scale_code) {}

  __device__ void read(uint32_t stage, StripCells<Config>& cells) {
    weights_.read(stage * sizeof(typename Memory::Weights));
#pragma unroll
    for (int mma = 0; mma < 4; ++mma) {
      uint32_t a[4];
      weights_.decode(mma, a);
#pragma unroll
      for (int i = 0; i < 4; ++i) cells[mma / 2][mma % 2 * 4 + i] = a[i];
    }
  }

 private:
  Operands<T, Config::kBlock> weights_;
};

// A code's sign and magnitude, in those places of an FP8 byte, are its value times 2^-6. That holds
// for 0.5 too, which is a subnormal in both.
__device__ inline uint32_t as_fp8(uint32_t word, bool odd_nibbles) {
  const uint32_t signs = odd_nibbles ? word : word << 4;
  return ptx::select_bits(0x80808080, signs, odd_nibbles ? word >> 2 : word << 2) & 0x9C9C9C9C;
}

// Each warp needs all of its warpgroup's scales. Lane t of a quad brings those of warp t's strip,
// and those of the t-th 32 tokens.
template <typename Config>
class ScaledStrip {
  using Memory = jobs::Shared<Config>;
  using Band = jobs::Bands<Config>;
  static constexpr InputFormat kInput = Memory::kKernel.input;
  static constexpr int kMmaScales = Band::kRowBytes / 2 / Config::kBlock;

 public:
  __device__ ScaledStrip(const Memory& shared, const Packed& weights, int warp, int strip) {
    const int lane = threadIdx.x;
    const auto place = [&](int of_warp, int row) {
      return Band::place_of(weights,
                            (of_warp + strip * Memory::kKernel.row_warps) * kStripRows + row);
    };
    const auto band = [&](int at) {
      return ptx::shared_address(shared.weights) + at / Band::kRows * Band::kBytes;
    };
    const int own = place(warp, lane % 16);
    codes_ = band(own) + swizzled<Band::kRowBytes>(own % Band::kRows, lane / 16);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane / 4 + 8 * half;
      const int at = place(warp / 4 * 4 + lane % 4, row);
      scales_[half] =
          band(at) + Band::kCodeBytes + BlackwellLayout::swizzle(4, at % Band::kRows, 0);
      input_scales_[half] = ptx::shared_address(shared.inputs) +
                            Memory::scales_of(lane % 4 * 32 + strip * kStripRows + row);
    }
  }

  __device__ void read(uint32_t stage, StripCells<Config>& cells) const {
    const uint32_t offset = stage * sizeof(typename Memory::Weights);
    // The swizzle doesn't carry, so a later pair of pieces is found by flipping bits.
#pragma unroll
    for (int pair = 0; pair < Band::kRowBytes / 32; ++pair) {
      uint32_t words[4];
      ptx::load_matrices(words, (codes_ ^ 32 * pair) + offset);
      if constexpr (kInput == InputFormat::kMxfp8) {
#pragma unroll
        for (int i = 0; i < 8; ++i) cells[pair][i] = as_fp8(words[i / 4 * 2 + i % 2], i % 4 >= 2);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) cells[pair / 2][pair % 2 * 4 + i] = words[i];
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto of_token =
          ptx::load_shared<uint4>(input_scales_[half] + stage * sizeof(typename Memory::Inputs));
      const uint32_t words[4] = {of_token.x, of_token.y, of_token.z, of_token.w};
#pragma unroll
      for (int mma = 0; mma < 4; ++mma) {
        const int first = mma * kMmaScales;
        const auto group = ptx::load_shared<uint32_t>(
            scales_[half] + offset + first / 4 * BlackwellLayout::kScaleGroupBytes);
        cells[kWeightScales / 16][2 * mma + half] = group >> first % 4 * 8;
        cells[kInputScales / 16][2 * mma + half] = words[mma];
      }
    }
  }

 private:
  uint32_t codes_;
  uint32_t scales_[2];
  uint32_t input_scales_[2];
};

}  // namespace anyfp4::core::sm100_tmem
