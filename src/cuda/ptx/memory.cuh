// Loads and copies. Shared memory is named by 32-bit addresses.
#pragma once

#include <cstdint>

namespace anyfp4::core::ptx {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Makes the compiler keep a value in a register, rather than work it out again in a main loop.
// ptxas sees through an empty asm, but not through a shuffle with oneself. For whole warps.
__device__ inline uint32_t opaque(uint32_t value) { return __shfl_sync(~0U, value, threadIdx.x); }

// For a pointer it is enough to stop the front end from taking it apart.
template <typename T>
__device__ inline const T* opaque(const T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

template <typename T>
__device__ inline T load_shared(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

__device__ inline void store_shared(uint32_t address, const float (&v)[4]) {
  *static_cast<float4*>(__cvta_shared_to_generic(address)) = {v[0], v[1], v[2], v[3]};
}

// Four 8 x 8 matrices of 16-bit elements. Lane 8 m + r names row r of matrix m, and lane 4 r + t
// receives word t of row r of each.
__device__ inline void load_matrices(uint32_t (&v)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
               : "r"(address)
               : "memory");
}

// Copies kBytes if `present`, and otherwise writes zeros and reads nothing. Unless `enabled` it
// does nothing at all: a predicate, unlike a branch, leaves a main loop in one piece to schedule.
template <int kBytes, bool kThroughL1 = (kBytes < 16)>
__device__ inline void copy_async(uint32_t to, const void* from, bool enabled = true,
                                  bool present = true) {
#define ANYFP4_COPY(cache)                                                         \
  asm volatile(                                                                    \
      "{ .reg .pred on, absent; setp.ne.b32 on, %3, 0; setp.eq.b32 absent, %4, 0;" \
      "@on cp.async." cache ".shared.global [%0], [%1], %2, absent; }" ::"r"(to),  \
      "l"(from), "n"(kBytes), "r"(int{enabled}), "r"(int{present})                 \
      : "memory")
  if constexpr (kThroughL1) {
    ANYFP4_COPY("ca");
  } else {
    ANYFP4_COPY("cg");
  }
#undef ANYFP4_COPY
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace anyfp4::core::ptx
