// How an SM120 block brings a step of its weights, and of its tokens' block scales, through shared
// memory. StageLayout says where they lie.
#pragma once

#include "cuda/ptx/block_scaled.cuh"
#include "cuda/stages/input_pipe.cuh"
#include "families/sm120/kernels.h"

namespace anyfp4::core::sm120 {

// The scales of one row that one MMA takes: 4 for NVFP4, 2 for MXFP4 and 1 beside MXFP8.
template <InputFormat kInput>
using ScalesOfMma =
    std::conditional_t<kInput == InputFormat::kNvfp4, uint32_t,
                       std::conditional_t<kInput == InputFormat::kMxfp4, uint16_t, uint8_t>>;

// A warp copies and reads the codes of its own 32 rows. Scales move as they are packed, in groups
// of 128 rows x 4, one group to a warp. Rows past the last repeat earlier ones; nothing stores
// their sums.
template <int kIndex>
class WeightPipe {
  static constexpr InputFormat kInput = kKernels[kIndex].input;
  static constexpr StageLayout kStage{kKernels[kIndex]};
  static constexpr int kRowBytes = StageLayout::kWeightRowBytes;
  static constexpr int kGroupBytes = BlackwellLayout::kScaleGroupBytes;
  static constexpr int kGroups = kStage.scales_in_row / 4;  // to a step of 128 rows
  static_assert(kKernels[kIndex].strips == 2 && kStage.rows % 128 == 0);

 public:
  __device__ WeightPipe(const Block& block, uint32_t shared) {
    const Packed& packed = block.gemm.weights;
    const Geometry geometry{packed.geometry.rows, packed.geometry.columns, block_of(kInput)};
    const uint8_t* weights = packed.expert_data(block.tile.expert);
    const uint32_t lane = threadIdx.x;
    const uint32_t warp = block.warp;

    const auto stored = [&](int row) { return packed.stored_row<BlackwellLayout>(row); };
    const int row = stored(min(block.first_row + 32 * block.warp, geometry.rows - 32) + lane / 4);
    codes_ = ptx::opaque(weights + BlackwellLayout::chunk_offset(geometry, row, lane % 4));
    eight_rows_ = BlackwellLayout::chunk_offset(geometry, stored(8) - stored(0), 0);
    sixteen_rows_ = BlackwellLayout::chunk_offset(geometry, stored(16) - stored(0), 0);
    codes_to_ = ptx::opaque(shared + swizzled<kRowBytes>(32 * warp + lane / 4, lane % 4));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      read_codes_[half] =
          ptx::opaque(shared + swizzled<kRowBytes>(32 * warp + lane % 16, 2 * half + lane / 16));
    }

    const uint32_t scales = shared + kStage.weight_scales;
    // Where all up rows come before all gate rows, a stage has 128 of each: a whole group apiece.
    const bool halves = kStage.rows == 256 && packed.gate_run > kShortRun;
    const int group = block.warp / kGroups;
    const int group_row =
        min(halves ? block.first_row / 2 + group * packed.gate_run : block.first_row + 128 * group,
            geometry.rows - 128);
    scales_ =
        ptx::opaque(16 * lane + packed.block_scale<BlackwellLayout>(
                                    geometry, block.tile.expert, group_row, 4 * (warp % kGroups)));
    scales_to_ = ptx::opaque(scales + warp * kGroupBytes + 16 * lane);
    copies_scales_ = warp < kStage.rows / 128 * kGroups;
    // The MMA takes row g's scales from lane 4 g, and row g + 8's from lane 4 g + 1.
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      const int in_block = 32 * warp + strip * kStripRows + lane / 4 + lane % 2 * 8;
      const int own = halves ? up_then_gate_row(in_block, 128) : stored(in_block);
      read_scales_[strip] =
          ptx::opaque(scales + BlackwellLayout::swizzle(kStage.scales_in_row, own, 0));
    }
  }

  __device__ void copy(uint32_t offset, uint32_t step, bool enabled) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::copy_async<16>(codes_to_ + offset + 8 * i * kRowBytes,
                          codes_ + i % 2 * eight_rows_ + i / 2 * sixteen_rows_ + step * kRowBytes,
                          enabled);
    }
    ptx::copy_async<16>(scales_to_ + offset, scales_ + uint64_t{step} * (kGroups * kGroupBytes),
                        enabled && copies_scales_);
  }

  // 64 columns of a strip. Packed nibbles are the A operand of an FP4 MMA as they are.
  __device__ void read_codes(uint32_t offset, int strip, int half, uint32_t (&words)[4]) const {
    ptx::load_matrices(words, read_codes_[half] + offset + strip * kStripRows * kRowBytes);
  }

  __device__ uint32_t read_scales(uint32_t offset, int strip, int mma) const {
    const int index = mma * sizeof(ScalesOfMma<kInput>);
    return ptx::load_shared<ScalesOfMma<kInput>>(
        read_scales_[strip] + offset + BlackwellLayout::swizzle(kStage.scales_in_row, 0, index));
  }

 private:
  const uint8_t* codes_;
  const uint8_t* scales_;
  int64_t eight_rows_;
  int64_t sixteen_rows_;
  uint32_t codes_to_;
  uint32_t scales_to_;
  uint32_t read_codes_[2];
  uint32_t read_scales_[2];
  bool copies_scales_;
};

// A thread copies one token's scales.
template <int kIndex>
class InputScalePipe {
  static constexpr InputFormat kInput = kKernels[kIndex].input;
  static constexpr int kBytes = StageLayout(kKernels[kIndex]).scales_in_row;

 public:
  __device__ InputScalePipe(const Block& block, const uint8_t* scales, uint32_t shared)
      : from_(ptx::opaque(scales + block.x_row(block.thread) *
                                       block_scales_in_row(kInput, block.gemm.inputs))),
        to_(ptx::opaque(shared + block.thread * kBytes)),
        read_(ptx::opaque(shared + threadIdx.x / 4 * kBytes)),
        has_token_(ptx::opaque(uint32_t{block.thread < block.tile.count}) != 0) {}

  __device__ void copy(uint32_t offset, uint32_t step, bool enabled) const {
    ptx::copy_async<kBytes>(to_ + offset, from_ + step * kBytes, enabled && has_token_);
  }

  // For tokens 8 i to 8 i + 7.
  __device__ uint32_t read(uint32_t offset, int i, int mma) const {
    return ptx::load_input_scales<ScalesOfMma<kInput>>(read_ + offset + 8 * i * kBytes +
                                                       mma * sizeof(ScalesOfMma<kInput>));
  }

 private:
  const uint8_t* from_;
  uint32_t to_;
  uint32_t read_;
  bool has_token_;
};

}  // namespace anyfp4::core::sm120
