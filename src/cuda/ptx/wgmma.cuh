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

#define ANYFP4_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define ANYFP4_NAMES_32                                                           \
  ANYFP4_NAMES_16                                                                 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, " \
  "%31"
#define ANYFP4_NAMES_64                                                              \
  ANYFP4_NAMES_32                                                                    \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define ANYFP4_NAMES_96                                                              \
  ANYFP4_NAMES_64                                                                    \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define ANYFP4_NAMES_128                                                                     \
  ANYFP4_NAMES_96                                                                            \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, " \
  "%111"                                                                                     \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, "   \
  "%126, %127"
#define ANYFP4_SUMS_4(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define ANYFP4_SUMS_16(i) \
  ANYFP4_SUMS_4(i), ANYFP4_SUMS_4(i + 1), ANYFP4_SUMS_4(i + 2), ANYFP4_SUMS_4(i + 3)
#define ANYFP4_SUMS_32(i) ANYFP4_SUMS_16(i), ANYFP4_SUMS_16(i + 4)
#define ANYFP4_SUMS_64(i) ANYFP4_SUMS_32(i), ANYFP4_SUMS_32(i + 8)
#define ANYFP4_SUMS_96(i) ANYFP4_SUMS_64(i), ANYFP4_SUMS_32(i + 16)
#define ANYFP4_SUMS_128(i) ANYFP4_SUMS_64(i), ANYFP4_SUMS_64(i + 16)
#define ANYFP4_WGMMA_OF(kind, tokens, sums, inputs)                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens kind " {" ANYFP4_NAMES_##sums \
               "}, " inputs ";"                                                          \
               : ANYFP4_SUMS_##sums(0)                                                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe_operand(b)))
#define ANYFP4_WGMMA(tokens, sums, inputs)                                                      \
  template <typename T>                                                                         \
  __device__ inline void wgmma(float(&d)[(tokens) / 8][4], const uint32_t(&a)[4], uint32_t b) { \
    if constexpr (std::is_same_v<T, Fp8>) {                                                     \
      ANYFP4_WGMMA_OF("k32.f32.e4m3.e4m3", tokens, sums, inputs ", 1, 1, 1");                   \
    } else if constexpr (kIsBf16<T>) {                                                          \
      ANYFP4_WGMMA_OF("k16.f32.bf16.bf16", tokens, sums, inputs ", 1, 1, 1, 0");                \
    } else {                                                                                    \
      ANYFP4_WGMMA_OF("k16.f32.f16.f16", tokens, sums, inputs ", 1, 1, 1, 0");                  \
    }                                                                                           \
  }

// d[64 x tokens] += a[64 x k] b[k x tokens], where k is 16, or 32 in FP8. Each of the four warps
// holds 16 rows, laid out as for mma() with a register's bytes in place of its pair; d[i] is its
// tokens 8 i to 8 i + 7.
ANYFP4_WGMMA(32, 16, "{%16, %17, %18, %19}, %20")
ANYFP4_WGMMA(64, 32, "{%32, %33, %34, %35}, %36")
ANYFP4_WGMMA(128, 64, "{%64, %65, %66, %67}, %68")
ANYFP4_WGMMA(192, 96, "{%96, %97, %98, %99}, %100")
ANYFP4_WGMMA(256, 128, "{%128, %129, %130, %131}, %132")

// Moves registers from one warpgroup to the others.
template <int kRegisters>
__device__ inline void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Barrier 0 is __syncthreads()'s.
__device__ inline void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}

// The block's first kCount warpgroups.
template <int kCount>
__device__ inline void sync_warpgroups() {
  asm volatile("bar.sync %0, %1;" ::"n"(kCount + 1), "n"(128 * kCount) : "memory");
}

}  // namespace anyfp4::core::ptx
