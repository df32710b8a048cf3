// Hopper's warpgroup MMA (sm_90a), with A in registers and B in shared memory.
#pragma once

#include "cuda/ptx/math.cuh"

namespace anyfp4::core::ptx {

// B is rows of 128 bytes, one to a token, whose 16-byte pieces are XORed with the row's number.
// wgmma counts its place in such pieces: a multiple of 64, plus 2 for each MMA along K.
__device__ inline uint32_t operand_address(uint32_t address) { return address / 16 % 0x4000; }

__device__ inline uint64_t describe_operand(uint32_t pieces) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRowsApart = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kEightRowsApart | pieces;
}

// Comes between writing A or the sums and the wgmma that reads them.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler doesn't know that a wgmma is asynchronous. This keeps its own uses of a register on
// the right side of a fence or a wait.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <typename T, int kCount>
__device__ inline void pin(T (&values)[kCount]) {
#pragma unroll
  for (T& value : values) pin(value);
}

// ptxas doesn't see pin(), and to save registers it moves arithmetic past a wait. It moves none
// past a loop, and this is one that never runs.
__device__ inline void end_basic_block(uint32_t not_zero) {
  asm volatile(
      "{ .reg .pred never; setp.eq.u32 never, %0, 0;"
      "again: @never nanosleep.u32 0; @never bra.uni again; }" ::"r"(not_zero)
      : "memory");
}

// An asm statement must spell out its operands. The inputs are passed as if they were outputs, so
// that they are %0 to %5 at every width. ANYFP4_UP_TO_n lists the sums after the first four, for n
// tokens.
// clang-format off
#define ANYFP4_UP_TO_8(F)
#define ANYFP4_UP_TO_16(F) ANYFP4_UP_TO_8(F) F(10, 11, 12, 13)
#define ANYFP4_UP_TO_24(F) ANYFP4_UP_TO_16(F) F(14, 15, 16, 17)
#define ANYFP4_UP_TO_32(F) ANYFP4_UP_TO_24(F) F(18, 19, 20, 21)
#define ANYFP4_UP_TO_40(F) ANYFP4_UP_TO_32(F) F(22, 23, 24, 25)
#define ANYFP4_UP_TO_48(F) ANYFP4_UP_TO_40(F) F(26, 27, 28, 29)
#define ANYFP4_UP_TO_56(F) ANYFP4_UP_TO_48(F) F(30, 31, 32, 33)
#define ANYFP4_UP_TO_64(F) ANYFP4_UP_TO_56(F) F(34, 35, 36, 37)
#define ANYFP4_UP_TO_72(F) ANYFP4_UP_TO_64(F) F(38, 39, 40, 41)
#define ANYFP4_UP_TO_80(F) ANYFP4_UP_TO_72(F) F(42, 43, 44, 45)
#define ANYFP4_UP_TO_88(F) ANYFP4_UP_TO_80(F) F(46, 47, 48, 49)
#define ANYFP4_UP_TO_96(F) ANYFP4_UP_TO_88(F) F(50, 51, 52, 53)
#define ANYFP4_UP_TO_104(F) ANYFP4_UP_TO_96(F) F(54, 55, 56, 57)
#define ANYFP4_UP_TO_112(F) ANYFP4_UP_TO_104(F) F(58, 59, 60, 61)
#define ANYFP4_UP_TO_120(F) ANYFP4_UP_TO_112(F) F(62, 63, 64, 65)
#define ANYFP4_UP_TO_128(F) ANYFP4_UP_TO_120(F) F(66, 67, 68, 69)
#define ANYFP4_UP_TO_136(F) ANYFP4_UP_TO_128(F) F(70, 71, 72, 73)
#define ANYFP4_UP_TO_144(F) ANYFP4_UP_TO_136(F) F(74, 75, 76, 77)
#define ANYFP4_UP_TO_152(F) ANYFP4_UP_TO_144(F) F(78, 79, 80, 81)
#define ANYFP4_UP_TO_160(F) ANYFP4_UP_TO_152(F) F(82, 83, 84, 85)
#define ANYFP4_UP_TO_168(F) ANYFP4_UP_TO_160(F) F(86, 87, 88, 89)
#define ANYFP4_UP_TO_176(F) ANYFP4_UP_TO_168(F) F(90, 91, 92, 93)
#define ANYFP4_UP_TO_184(F) ANYFP4_UP_TO_176(F) F(94, 95, 96, 97)
#define ANYFP4_UP_TO_192(F) ANYFP4_UP_TO_184(F) F(98, 99, 100, 101)
#define ANYFP4_UP_TO_256(F) ANYFP4_UP_TO_192(F) F(102, 103, 104, 105) F(106, 107, 108, 109) \
  F(110, 111, 112, 113) F(114, 115, 116, 117) F(118, 119, 120, 121) \
  F(122, 123, 124, 125) F(126, 127, 128, 129) F(130, 131, 132, 133)
#define ANYFP4_NAMES(a, b, c, d) ", %" #a ", %" #b ", %" #c ", %" #d
#define ANYFP4_SUM(name) "+f"(sums[kFirst + ((name) - 6) / 4][((name) - 6) % 4])
#define ANYFP4_SUMS(a, b, c, d) , ANYFP4_SUM(a), ANYFP4_SUM(b), ANYFP4_SUM(c), ANYFP4_SUM(d)
#define ANYFP4_WGMMA_OF(tokens, kind, flags)                                          \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %5, 0;"                            \
               "wgmma.mma_async.sync.aligned.m64n" #tokens kind                       \
               " {%6, %7, %8, %9" ANYFP4_UP_TO_##tokens(ANYFP4_NAMES) "},"            \
               " {%0, %1, %2, %3}, %4, add, " flags "; }"                             \
               : "+r"(a0), "+r"(a1), "+r"(a2), "+r"(a3), "+l"(descriptor), "+r"(adds) \
                 ANYFP4_SUMS(6, 7, 8, 9) ANYFP4_UP_TO_##tokens(ANYFP4_SUMS));
// clang-format on
#define ANYFP4_WGMMA(tokens)                                     \
  if constexpr (kTokens == (tokens) && std::is_same_v<T, Fp8>) { \
    ANYFP4_WGMMA_OF(tokens, "k32.f32.e4m3.e4m3", "1, 1")         \
  } else if constexpr (kTokens == (tokens) && kIsBf16<T>) {      \
    ANYFP4_WGMMA_OF(tokens, "k16.f32.bf16.bf16", "1, 1, 0")      \
  } else if constexpr (kTokens == (tokens)) {                    \
    ANYFP4_WGMMA_OF(tokens, "k16.f32.f16.f16", "1, 1, 0")        \
  }

// sums[64 x kTokens] = a[64 x k] b[k x kTokens], plus their old values if `add`. k is 16, or 32 in
// FP8. Each of the four warps holds 16 rows, laid out as for mma() with a register's bytes in place
// of its pair; sums[kFirst + i] is its tokens 8 i to 8 i + 7.
template <typename T, int kTokens, int kFirst = 0, int kRoom>
__device__ inline void wgmma(float (&sums)[kRoom][4], const uint32_t (&a)[4], uint32_t b,
                             bool add = true) {
  static_assert(kTokens % 8 == 0 && (kTokens <= 192 || kTokens == 256));
  static_assert(kFirst + kTokens / 8 <= kRoom);
  uint32_t a0 = a[0], a1 = a[1], a2 = a[2], a3 = a[3], adds = add;
  uint64_t descriptor = describe_operand(b);
  // clang-format off
  ANYFP4_WGMMA(8) ANYFP4_WGMMA(16) ANYFP4_WGMMA(24) ANYFP4_WGMMA(32) ANYFP4_WGMMA(40)
  ANYFP4_WGMMA(48) ANYFP4_WGMMA(56) ANYFP4_WGMMA(64) ANYFP4_WGMMA(72) ANYFP4_WGMMA(80)
  ANYFP4_WGMMA(88) ANYFP4_WGMMA(96) ANYFP4_WGMMA(104) ANYFP4_WGMMA(112) ANYFP4_WGMMA(120)
  ANYFP4_WGMMA(128) ANYFP4_WGMMA(136) ANYFP4_WGMMA(144) ANYFP4_WGMMA(152) ANYFP4_WGMMA(160)
  ANYFP4_WGMMA(168) ANYFP4_WGMMA(176) ANYFP4_WGMMA(184) ANYFP4_WGMMA(192) ANYFP4_WGMMA(256)
  // clang-format on
}

// Moves registers from one warpgroup to the others.
template <int kRegisters>
__device__ inline void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Numbered barriers, for some of a block's warps. Number 0 is __syncthreads()'s.
__device__ inline void sync_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void arrive_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void sync_warpgroup(int warpgroup) { sync_at(warpgroup + 1, 128); }

// The block's first kCount warpgroups.
template <int kCount>
__device__ inline void sync_warpgroups() {
  sync_at(kCount + 1, 128 * kCount);
}

// True in one lane of a warp. ptxas then knows that what follows needs no loop over the lanes.
__device__ inline bool elect() {
  int elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.b32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected != 0;
}

}  // namespace anyfp4::core::ptx
