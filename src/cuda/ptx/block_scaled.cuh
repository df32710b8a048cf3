// Blackwell's FP4 instructions. Compiled for SM90, each is replaced by its *twin*, which computes
// the same slowly, so that all the code around it can be tested on an H100. No other target
// compiles, so no kernel that uses them can have an empty body.
//
// A *timing twin* instead has instructions that take about as long, and gives wrong results.
#pragma once

#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/twin.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 900 && __CUDA_ARCH_FAMILY_SPECIFIC__ < 1000
#error "These instructions need a family target, such as sm_120f"
#endif

namespace anyfp4::core::ptx {

// Eight E2M1 codes, the first lowest.
__device__ inline uint32_t round_to_fp4(const float (&v)[8]) {
  uint32_t codes = 0;
#if __CUDA_ARCH__ == 900 && defined(ANYFP4_TIMING_TWIN)
  codes = round_to_fp8(v[0], v[1], v[2], v[3]) ^ round_to_fp8(v[4], v[5], v[6], v[7]);
#elif __CUDA_ARCH__ == 900
  for (int i = 0; i < 8; ++i) codes |= e2m1_code(v[i]) << 4 * i;
#else
  // The instruction puts its first operand in the high nibble.
  asm("{ .reg .b8 b0, b1, b2, b3;"
      "cvt.rn.satfinite.e2m1x2.f32 b0, %2, %1; cvt.rn.satfinite.e2m1x2.f32 b1, %4, %3;"
      "cvt.rn.satfinite.e2m1x2.f32 b2, %6, %5; cvt.rn.satfinite.e2m1x2.f32 b3, %8, %7;"
      "mov.b32 %0, {b0, b1, b2, b3}; }"
      : "=r"(codes)
      : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "f"(v[4]), "f"(v[5]), "f"(v[6]), "f"(v[7]));
#endif
  return codes;
}

// Beside FP8, each weight takes bits 5 to 2 of a byte. Masking gives a word's even nibbles and its
// odd ones, and x was quantized in that order.
__device__ inline void widen_codes(uint32_t upper, uint32_t lower, uint32_t (&a)[4]) {
  constexpr uint32_t kCodes = 0x3C3C3C3C;
  a[0] = upper << 2 & kCodes;
  a[1] = lower << 2 & kCodes;
  a[2] = upper >> 2 & kCodes;
  a[3] = lower >> 2 & kCodes;
}

// The timing twin has no use for these, but must load them all the same.
template <typename T>
__device__ inline T load_input_scales(uint32_t address) {
#if __CUDA_ARCH__ == 900 && defined(ANYFP4_TIMING_TWIN)
  return *static_cast<const volatile T*>(__cvta_shared_to_generic(address));
#else
  return load_shared<T>(address);
#endif
}

// Not inlined, since a main loop has up to 128 of them.
template <InputFormat kInput>
__device__ __noinline__ std::array<float, 4> call_twin_mma(std::array<float, 4> sums,
                                                           twin::Fragments own,
                                                           twin::ScaleLanes lanes) {
  const auto read = [&](int fragment, int lane) { return __shfl_sync(~0U, own[fragment], lane); };
  return twin::twin_mma<kInput>(sums, threadIdx.x % 32, read, lanes);
}

// SM120 only; cuda/twin.h says what each lane holds. Only one pair of each quad gives `a_scales`,
// and one lane `b_scales`. An MMA names which, so a register can serve several.
template <InputFormat kInput, int kAPair = 0, int kBLane = 0>
__device__ inline void scaled_mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t a_scales,
                                  uint32_t b0, uint32_t b1, uint32_t b_scales) {
#if __CUDA_ARCH__ == 900 && defined(ANYFP4_TIMING_TWIN)
  // Three of these take an SM about the same four cycles. The weights' scales are mixed into their
  // codes, so that the work of making them stays.
#define ANYFP4_MMA                                       \
  "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 " \
  "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
  asm(ANYFP4_MMA ANYFP4_MMA ANYFP4_MMA
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0] ^ a_scales), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#undef ANYFP4_MMA
#elif __CUDA_ARCH__ == 900
  const std::array<float, 4> result =
      call_twin_mma<kInput>({sums[0], sums[1], sums[2], sums[3]},
                            {a[0], a[1], a[2], a[3], b0, b1, a_scales, b_scales}, {kAPair, kBLane});
  for (int i = 0; i < 4; ++i) sums[i] = result[i];
#else
#define ANYFP4_MMA(kind)                                                             \
  asm("mma.sync.aligned.kind::" kind                                                 \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3},"             \
      " {%10}, {0, %12}, {%11}, {0, %13};"                                           \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(a_scales), \
        "r"(b_scales), "n"(kAPair), "n"(kBLane))
  if constexpr (kInput == InputFormat::kNvfp4) {
    ANYFP4_MMA("mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col.f32.e2m1.e2m1.f32.ue4m3");
  } else if constexpr (kInput == InputFormat::kMxfp4) {
    ANYFP4_MMA("mxf4nvf4.block_scale.scale_vec::2X.m16n8k64.row.col.f32.e2m1.e2m1.f32.ue8m0");
  } else {
    ANYFP4_MMA("mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col.f32.e2m1.e4m3.f32.ue8m0");
  }
#undef ANYFP4_MMA
#endif
}

}  // namespace anyfp4::core::ptx
