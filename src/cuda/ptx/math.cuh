// Arithmetic on registers that hold two BF16 or FP16 values.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <bit>
#include <cstdint>
#include <type_traits>

namespace anyfp4::core {

using Bf16 = __nv_bfloat16;
using Fp16 = __half;
using Fp8 = __nv_fp8_e4m3;

template <typename T>
constexpr bool kIsBf16 = std::is_same_v<T, Bf16>;

namespace ptx {

template <typename T>
using Pair = std::conditional_t<kIsBf16<T>, __nv_bfloat162, __half2>;

template <typename T>
__device__ inline Pair<T> as_pair(uint32_t bits) {
  return reinterpret_cast<const Pair<T>&>(bits);
}

template <typename P>
__device__ inline uint32_t as_bits(P pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

// In BF16 the library's conversion takes two instructions for the upper half.
template <typename T>
__device__ inline float half_of(uint32_t pair, int half) {
  if constexpr (kIsBf16<T>) return __uint_as_float(half == 0 ? pair << 16 : pair & 0xFFFF0000);
  return half == 0 ? as_pair<T>(pair).x : as_pair<T>(pair).y;
}

// Keeps subnormals, which decoding relies on.
template <typename T>
__device__ inline uint32_t multiply(uint32_t a, uint32_t b) {
  return as_bits(__hmul2(as_pair<T>(a), as_pair<T>(b)));
}

// One half of a pair in both places. This folds into the operand of the multiply that uses it.
template <typename T>
__device__ inline uint32_t broadcast(uint32_t pair, int half) {
  const Pair<T> both = as_pair<T>(pair);
  return as_bits(half == 0 ? Pair<T>(both.x, both.x) : Pair<T>(both.y, both.y));
}

// In both halves, by way of the FP16 pipe. So it mustn't look like a NaN or like -0.
__device__ inline uint32_t upper_half(uint32_t pair) {
  return as_bits(__hadd2(as_pair<Fp16>(broadcast<Fp16>(pair, 1)), as_pair<Fp16>(0)));
}

template <typename T>
__device__ inline uint32_t round_pair(float low, float high) {
  if constexpr (kIsBf16<T>) {
    return as_bits(__floats2bfloat162_rn(low, high));
  } else {
    return as_bits(__floats2half2_rn(low, high));
  }
}

// Four E4M3 bytes, the first lowest. The instruction needs SM89; older GPUs get software.
__device__ inline uint32_t round_to_fp8(float a, float b, float c, float d) {
  return __nv_fp8x4_e4m3(float4{a, b, c, d}).__x;
}

// __byte_perm() without its masking of the selector, in which a nibble's top bit fills the byte
// with its sign.
__device__ inline uint32_t pick_bytes(uint2 bytes, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(bytes.x), "r"(bytes.y), "r"(selector));
  return result;
}

// (a & mask) | (b & ~mask) in one instruction. Written in C, the compiler merges the masks with
// later ones and ends up with more.
__device__ inline uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(result) : "r"(a), "r"(b), "r"(mask));
  return result;
}

// sums[16 x 8] += a[16 x 16] b[16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a:    rows g, g + 8, g, g + 8 at columns 2 t, 2 t, 2 t + 8, 2 t + 8 (and the next column)
//   b:    token g at columns 2 t and 2 t + 8 (and the next)
//   sums: (row g, token 2 t), (g, 2 t + 1), (g + 8, 2 t), (g + 8, 2 t + 1)
// FP8 (SM89 and later) has twice the columns, four to a register.
template <typename T>
__device__ inline void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define ANYFP4_MMA(shape, type)                                         \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type           \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Fp8>) {
    ANYFP4_MMA("m16n8k32", "e4m3");
  } else if constexpr (kIsBf16<T>) {
    ANYFP4_MMA("m16n8k16", "bf16");
  } else {
    ANYFP4_MMA("m16n8k16", "f16");
  }
#undef ANYFP4_MMA
}

}  // namespace ptx
}  // namespace anyfp4::core
