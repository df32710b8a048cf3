// How a thread rounds a chunk of activations for Blackwell's MMAs.
#pragma once

#include "cuda/ptx/block_scaled.cuh"
#include "cuda/stages/row_chunks.cuh"

namespace anyfp4::core {

// Rounding saturates, and FP4 has no NaN, so these have to reach the output through the scale.
__device__ inline float reported_row_scale(float largest, float scale) {
  return isfinite(largest) ? scale : largest;
}

// Divides a block by its scale and by its row's, and returns its scale's byte.
template <InputFormat kInput, typename T>
__device__ uint32_t scale_block(const ChunkOf<T>& chunk, int first, float row_inverse,
                                float (&values)[kChunkColumns]) {
  constexpr int kBlock = block_of(kInput);
  const float largest = chunk.template largest<kBlock>(first);
  uint32_t byte;
  float inverse;
  if constexpr (kInput == InputFormat::kNvfp4) {
    const Fp8 scale(largest * row_inverse * (1 / kLargestFp4));
    byte = scale.__x;
    inverse = byte != 0 ? __frcp_rn(static_cast<float>(scale)) : 0;
  } else {
    byte = __float_as_uint(mx_block_scale(kInput, largest)) >> 23;
    inverse = __uint_as_float((2 * 127 - byte) << 23);
  }
#pragma unroll
  for (int i = first; i < first + kBlock; ++i) {
    values[i] = (kInput == InputFormat::kNvfp4 ? chunk[i] * row_inverse : chunk[i]) * inverse;
  }
  return byte;
}

template <typename Column>
__device__ void store_fp8(uint4* to, const float (&values)[kChunkColumns], Column column_of) {
  uint32_t words[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto value = [&](int byte) { return values[column_of(4 * i + byte)]; };
    words[i] = ptx::round_to_fp8(value(0), value(1), value(2), value(3));
  }
  to[0] = {words[0], words[1], words[2], words[3]};
  to[1] = {words[4], words[5], words[6], words[7]};
}

}  // namespace anyfp4::core
