// The tensor cores of SM100, SM103 and SM110; cuda/tensor_core.h says what lies where. Compiled for
// SM90 these are twins, whose tensor memory is global memory, and whose MMAs are done at once.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/tcgen05_twin.cuh"
#include "cuda/tensor_core.h"

#if __CUDA_ARCH__ != 900

namespace anyfp4::core::ptx {

// For one warp. It takes all of the SM's tensor memory, and leaves its address in shared memory.
__device__ inline void allocate_tensor_memory(uint32_t* address) {
  asm volatile(
      "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 512;"
      "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::"r"(shared_address(address))
      : "memory");
}

// For the same warp.
__device__ inline void free_tensor_memory(uint32_t address) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 512;" ::"r"(address) : "memory");
}

// A barrier orders these instructions between threads only if it has this before it and the next
// after it.
__device__ inline void fence_tensor_memory_before() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

__device__ inline void fence_tensor_memory_after() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// For a whole warp, as stored_cell() says: 16 columns of a strip.
__device__ inline void store_cells(uint32_t address, const uint32_t (&v)[8]) {
  asm volatile(
      "tcgen05.st.sync.aligned.16x128b.x4.b32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8};" ::"r"(
          address),
      "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]), "r"(v[4]), "r"(v[5]), "r"(v[6]), "r"(v[7])
      : "memory");
}

__device__ inline void wait_for_stored_cells() {
  asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory");
}

// Likewise, as loaded_cell() says. The registers hold them only after the wait, and need pin().
__device__ inline void load_cells(float (&a)[4], float (&b)[4], uint32_t address) {
  asm volatile("tcgen05.ld.sync.aligned.16x256b.x2.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
               : "=f"(a[0]), "=f"(a[1]), "=f"(a[2]), "=f"(a[3]), "=f"(b[0]), "=f"(b[1]), "=f"(b[2]),
                 "=f"(b[3])
               : "r"(address)
               : "memory");
}

__device__ inline void wait_for_loaded_cells() {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
}

constexpr int kMmaThreads = 1;

// For a whole warpgroup. It is true in the kMmaThreads that are to call the next two.
__device__ inline bool issues_mmas(int warp) { return warp % 4 == 0 && elect(); }

// sums = weights x, plus their old values if `add`. T is x's type, if it has 16 bits. The others
// are addresses in tensor memory, but for `x`, which is from operand_address().
template <InputFormat kInput, typename T>
__device__ inline void tensor_mma(uint32_t sums, uint32_t weights, uint32_t weight_scales,
                                  uint32_t x, uint32_t x_scales, uint32_t instruction, bool add) {
#define ANYFP4_MMA(kind, scales)                                                                \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %6, 0; tcgen05.mma.cta_group::1.kind::" kind \
               " [%0], [%1], %2, %3, " scales "add; }" ::"r"(sums),                             \
               "r"(weights), "l"(tensor_core::describe_input(x)), "r"(instruction),             \
               "r"(weight_scales), "r"(x_scales), "r"(int{add})                                 \
               : "memory")
  if constexpr (kInput == InputFormat::k16Bit) {
    ANYFP4_MMA("f16", "");
  } else if constexpr (kInput == InputFormat::kNvfp4) {
    ANYFP4_MMA("mxf4nvf4.block_scale.block16", "[%4], [%5], ");
  } else if constexpr (kInput == InputFormat::kMxfp4) {
    ANYFP4_MMA("mxf4.block_scale.block32", "[%4], [%5], ");
  } else {
    ANYFP4_MMA("mxf8f6f4.block_scale", "[%4], [%5], ");
  }
#undef ANYFP4_MMA
}

// Arrives later, when this thread's MMAs so far have finished.
__device__ inline void arrive_after_mmas(uint32_t barrier) {
  asm volatile(
      "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier)
      : "memory");
}

}  // namespace anyfp4::core::ptx

#endif
