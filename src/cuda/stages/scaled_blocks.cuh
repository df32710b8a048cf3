// How a thread rounds a chunk of activations for Blackwell's MMAs.
#pragma once

#include "cuda/ptx/block_scaled.cuh"
#include "cuda/stages/row_chunks.cuh"

namespace anyfp4::core {

// Correctly rounded if both it and the result are normal. __frcp_rn() does the same for those, but
// comes with a call for all others, and an epilogue has no registers to spare for that.
__device__ inline float inverse_of_normal(float value) {
  float near;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(near) : "f"(value));
  return fmaf(near, fmaf(-value, near, 1), near);
}

// Divides a block's values, and returns its wide scale.
template <InputFormat kInput, typename T>
__device__ float scale_block(const ChunkOf<T>& chunk, int first, const BlockScaling& scaling,
                             float (&values)[kChunkColumns]) {
  constexpr int kBlock = block_of(kInput);
  const float wide = scaling.wide(chunk.template largest<kBlock>(first));
  const float inverse = kInput == InputFormat::kNvfp4 ? inverse_of_normal(scaling.divisor(wide))
                                                      : inverse_of_power(wide);
#pragma unroll
  for (int i = first; i < first + kBlock; ++i) values[i] = chunk[i] * inverse;
  return wide;
}

// As the MMA takes it. `power` is the row's.
template <InputFormat kInput>
__device__ uint32_t scale_byte(float wide, float power) {
  if (kInput != InputFormat::kNvfp4) return __float_as_uint(wide) >> 23;
  return Fp8(wide * inverse_of_power(power)).__x;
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
