// How the quantizing kernels read a row. A thread takes a chunk at a time: once to find the row's
// largest magnitude, and again, from registers or cache, to round it.
#pragma once

#include "cuda/entry_points.h"
#include "cuda/ptx/math.cuh"

namespace anyfp4::core {

__device__ inline float inverse_of_power(float power_of_two) {
  return __uint_as_float((254U << 23) - __float_as_uint(power_of_two));
}

// Of a row's FP8 scale, which is a power of two unless it is the static one.
__device__ inline float inverse_of_fp8_scale(float scale, float fixed, float fixed_inverse) {
  return scale == fixed ? fixed_inverse : inverse_of_power(scale);
}

// In each half, with any sign. A NaN counts as the largest. Written in C it takes two instructions.
template <typename T>
__device__ inline uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
  if constexpr (kIsBf16<T>) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

template <typename T>
__device__ inline float larger_magnitude(uint32_t pair) {
  return fabsf(ptx::half_of<T>(larger_magnitudes<T>(pair, pair >> 16), 0));
}

template <typename T>
__device__ inline uint32_t larger_magnitudes(uint32_t pair, const uint4& piece) {
  const auto larger = [](uint32_t a, uint32_t b) { return larger_magnitudes<T>(a, b); };
  return larger(pair, larger(larger(piece.x, piece.y), larger(piece.z, piece.w)));
}

// Magnitudes are ordered as their bits are.
template <typename T>
__device__ inline float largest_in_warp(uint32_t pair) {
  return __uint_as_float(__reduce_max_sync(~0U, __float_as_uint(larger_magnitude<T>(pair))));
}

template <typename T>
struct alignas(16) ChunkOf {
  uint32_t pairs[kChunkColumns / 2];

  // Columns past the row's end, which is a multiple of 16, are zeros. Each load takes half a
  // sector, so without L1 every sector is fetched twice.
  template <bool kThroughL1 = true>
  __device__ void load(const T* row, int first, int columns) {
#pragma unroll
    for (int i = 0; i < kChunkColumns / 8; ++i) {
      const auto* from = reinterpret_cast<const uint4*>(row + first) + i;
      reinterpret_cast<uint4*>(pairs)[i] = first + 8 * i >= columns ? uint4{}
                                           : kThroughL1             ? *from
                                                                    : __ldcg(from);
    }
  }

  // Beside a sort this comes before the wait that clears L1 of stale lines, and has to read L2.
  __device__ void load(const QuantizeStep& step, const T* row, int first) {
    if (step.follows_sort) {
      load<false>(row, first, step.columns);
    } else {
      load(row, first, step.columns);
    }
  }

  __device__ float operator[](int column) const {
    return ptx::half_of<T>(pairs[column / 2], column % 2);
  }

  // Of kColumns magnitudes from `first` on.
  template <int kColumns = kChunkColumns>
  __device__ float largest(int first = 0) const {
    uint32_t result = pairs[first / 2];
#pragma unroll
    for (int i = 1; i < kColumns / 2; ++i) {
      result = larger_magnitudes<T>(result, pairs[first / 2 + i]);
    }
    return larger_magnitude<T>(result);
  }
};

// -1 if this thread has none. A block has several rows only if each has just one warp.
__device__ inline int64_t row_to_quantize(const QuantizeStep& step) {
  const int64_t row = blockIdx.x * blockDim.y + threadIdx.y;
  return row < (step.tally != nullptr ? read_routing(&step.tally->rows) : step.rows) ? row : -1;
}

// Returns the row's largest magnitude. It leaves the thread's chunk of the last pass in `chunk`,
// and that pass's first column in `first`.
template <typename T>
__device__ inline float scan_row(const QuantizeStep& step, const T* x, ChunkOf<T>& chunk,
                                 int& first) {
  const int stride = blockDim.x * kChunkColumns;
  uint32_t bits = 0;  // Magnitudes are ordered as their bits are.
  for (first = 0;; first += stride) {
    chunk.load(step, x, first + threadIdx.x * kChunkColumns);
    bits = max(bits, __float_as_uint(chunk.largest()));
    if (first + stride >= step.columns) break;
  }
  __shared__ uint32_t of_warps[kQuantizeThreads / 32];
  bits = __reduce_max_sync(~0U, bits);
  if (blockDim.x > 32) {
    const uint32_t lane = threadIdx.x % 32;
    if (lane == 0) of_warps[threadIdx.x / 32] = bits;
    __syncthreads();
    bits = __reduce_max_sync(~0U, lane < blockDim.x / 32 ? of_warps[lane] : 0);
  }
  return __uint_as_float(bits);
}

// After scan_row(), loads each of the thread's chunks and calls visit(its first column). It goes
// backwards, since the last is still in registers.
template <typename T, typename Visitor>
__device__ __forceinline__ void for_each_chunk(const QuantizeStep& step, const T* x,
                                               ChunkOf<T>& chunk, int first, Visitor visit) {
  const int stride = blockDim.x * kChunkColumns;
  for (int column = first + threadIdx.x * kChunkColumns; column >= 0; column -= stride) {
    if (column < first) chunk.load(step, x, column);
    visit(column);
  }
}

}  // namespace anyfp4::core
