// A warp that multiplies one strip of weights by one row of x.
//
// This is the loop of portable/decode.cuh, cut down to one token. Its addresses are worked out
// before the expert is known.
#pragma once

#include "cuda/stages/lane_chunks.cuh"
#include "cuda/stages/weight_pipe.cuh"
#include "families/per_slot/kernels.h"

namespace anyfp4::core::per_slot {

// Every column of the MMA is the one token, so a quad's lanes have the same two sums. Lane 4 g
// keeps that of row g, and lane 4 g + 1 that of row g + 8.
__device__ inline bool holds_a_row() { return threadIdx.x % 4 < 2; }
__device__ inline int row_in_strip() { return threadIdx.x / 4 + threadIdx.x % 2 * 8; }

template <typename T, typename L, int kBlock>
class StripWarp {
  static constexpr int kStages = 2;
  static constexpr uint32_t kStageBytes = kStepStripBytes + kDecodeRowBytes;
  static_assert(kStages * kStageBytes == kRingBytes);

 public:
  // It takes every `stride`-th step from `first` on. The warps' rings follow each other.
  __device__ StripWarp(const Gemm& gemm, const T* x, int strip, int first, int stride,
                       uint32_t rings, int warp)
      : StripWarp(gemm, x, strip, first, stride, rings + warp * kRingBytes) {}

  __device__ void start(int expert) {
    weights_.move_by(packed_, expert);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      copy_weights(stage * kStageBytes, first_ + stage * stride_);
      copy_x(stage * kStageBytes, first_ + stage * stride_);
      ptx::commit_copies();
    }
  }

  // The same in two halves, for an x that isn't ready yet.
  __device__ void start_weights(int expert) {
    weights_.move_by(packed_, expert);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      copy_weights(stage * kStageBytes, first_ + stage * stride_);
    }
  }

  __device__ void start_x() const {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      copy_x(stage * kStageBytes, first_ + stage * stride_);
      ptx::commit_copies();
    }
  }

  // Returns the sum for row_in_strip().
  __device__ float multiply() const {
    float sums[4] = {};
    uint32_t offset = 0;
#pragma unroll 1
    for (int step = first_; step < steps_; step += stride_, offset = kStageBytes - offset) {
      ptx::wait_for_copies<kStages - 1>();
      __syncwarp();  // Lanes read what their neighbours copied...
      LaneChunks<L, kBlock> chunks;
      chunks.read(addresses_, offset);
      uint4 x[4];
#pragma unroll
      for (int piece = 0; piece < 4; ++piece) {
        x[piece] = ptx::load_shared<uint4>(x_read_ + offset + 16 * piece);
      }
      __syncwarp();  // ...and refill the stage as soon as it is in registers.
      if (const int next = step + kStages * stride_; next < steps_) {
        copy_weights(offset, next);
        copy_x(offset, next);
      }
      ptx::commit_copies();
#pragma unroll
      for (int piece = 0; piece < 4; ++piece) {
        uint32_t a[2][4];
        chunks.decode(piece, decode_scales_, a);
        ptx::mma<T>(sums, a[0], x[piece].x, x[piece].y);
        ptx::mma<T>(sums, a[1], x[piece].z, x[piece].w);
      }
    }
    return threadIdx.x % 2 == 0 ? sums[0] : sums[2];
  }

 private:
  __device__ StripWarp(const Gemm& gemm, const T* x, int strip, int first, int stride,
                       uint32_t ring)
      : weights_(gemm.weights, 0, strip, ring),
        addresses_(ring),
        decode_scales_(gemm.weights.scale_code),
        packed_(gemm.weights),
        x_(ptx::opaque(x + 8 * threadIdx.x)),
        x_to_(ptx::opaque(ring + kStepStripBytes + piece_offset(threadIdx.x))),
        x_read_(ptx::opaque(ring + kStepStripBytes + piece_offset(threadIdx.x % 4 * 4))),
        columns_left_(ptx::opaque(gemm.inputs - 8 * threadIdx.x)),
        first_(first),
        stride_(stride),
        steps_(ceil_div(gemm.inputs, kDecodeStepColumns)) {}

  __device__ void copy_weights(uint32_t offset, int step) const {
    weights_.copy(offset, 2 * step, step < steps_);
  }

  // Through L1, since the SM's other warps want the same x.
  __device__ void copy_x(uint32_t offset, int step) const {
    const uint32_t column = step * kDecodeStepColumns;
    ptx::copy_async<16, true>(x_to_ + offset, x_ + column, threadIdx.x < 16 && step < steps_,
                              static_cast<int>(column) < columns_left_);
  }

  WeightPipe<L, kBlock, 1, 2> weights_;
  const typename LaneChunks<L, kBlock>::Addresses addresses_;
  const ScaleDecoder<T, L> decode_scales_;
  const Packed& packed_;
  const T* const x_;
  const uint32_t x_to_;
  const uint32_t x_read_;
  const int columns_left_;
  const int first_;
  const int stride_;
  const int steps_;
};

}  // namespace anyfp4::core::per_slot
