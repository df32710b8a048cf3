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
__device__ inline T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

template <typename T>
__device__ inline T load_shared(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

__device__ inline void store_shared(uint32_t address, const uint32_t (&v)[4]) {
  *static_cast<uint4*>(__cvta_shared_to_generic(address)) = {v[0], v[1], v[2], v[3]};
}

__device__ inline void store_shared(uint32_t address, const float (&v)[4]) {
  *static_cast<float4*>(__cvta_shared_to_generic(address)) = {v[0], v[1], v[2], v[3]};
}

__device__ inline void prefetch_line(const void* pointer) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer));
}

// Both are multiples of 16. Older GPUs than SM90 lack the instruction, and go without.
__device__ inline void prefetch_bytes(const void* pointer, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(pointer), "r"(bytes));
#endif
}

// Tells L2 that 128 aligned bytes need never be written to memory. Their value is then undefined.
__device__ inline void discard_line(const void* pointer) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(pointer) : "memory");
}

// For a whole warp, and all the lines that lie between two addresses.
__device__ inline void discard_whole_lines(uintptr_t start, uintptr_t end) {
#pragma unroll 1
  for (uintptr_t line = ((start + 127) / 128 + threadIdx.x) * 128; line + 128 <= end;
       line += 32 * 128) {
    discard_line(reinterpret_cast<const void*>(line));
  }
}

// pointer + a x b bytes, in one instruction. Left alone, the compiler takes two or three.
template <typename T>
__device__ inline T* offset_by(T* pointer, uint32_t a, uint32_t b) {
  T* result;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(result) : "r"(a), "r"(b), "l"(pointer));
  return result;
}

// Predicates, where the compiler would branch.
__device__ inline void store_global(void* to, uint32_t v, bool enabled) {
  asm volatile("{ .reg .pred on; setp.ne.b32 on, %2, 0; @on st.global.b32 [%0], %1; }" ::"l"(to),
               "r"(v), "r"(int{enabled}));
}

__device__ inline void store_global(void* to, float a, float b, bool enabled) {
  asm volatile(
      "{ .reg .pred on; setp.ne.b32 on, %3, 0; @on st.global.v2.f32 [%0], {%1, %2}; }" ::"l"(to),
      "f"(a), "f"(b), "r"(int{enabled}));
}

__device__ inline void store_global(void* to, uint2 v, bool enabled) {
  store_global(to, __uint_as_float(v.x), __uint_as_float(v.y), enabled);
}

__device__ inline void store_global(void* to, uint4 v, bool enabled) {
  asm volatile(
      "{ .reg .pred on; setp.ne.b32 on, %5, 0; @on st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::
          "l"(to),
      "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(int{enabled}));
}

// Four 8 x 8 matrices of 16-bit elements. Lane 8 m + r names row r of matrix m, and lane 4 r + t
// receives word t of row r of each.
__device__ inline void load_matrices(uint32_t (&v)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
               : "r"(address)
               : "memory");
}

// Likewise under a predicate, which all lanes must agree on.
__device__ inline void load_matrices_if(uint32_t (&v)[4], uint32_t address, bool enabled) {
  asm volatile(
      "{ .reg .pred on; setp.ne.b32 on, %5, 0;"
      "@on ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(v[0]), "+r"(v[1]), "+r"(v[2]), "+r"(v[3])
      : "r"(address), "r"(int{enabled})
      : "memory");
}

// The same transposed: lane 4 c + t receives column c of rows 2 t and 2 t + 1.
__device__ inline void load_transposed(uint32_t (&v)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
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

// a + b, for an address in shared memory that ptxas mustn't take apart again. In a cluster its top
// byte is the block's rank.
__device__ inline uint32_t whole_sum(uint32_t a, uint32_t b) { return min(a + b, 0x7FFFFFFFU); }

// Copies 16 bytes that won't be read again, and that L2 should give up first. Otherwise a layer's
// weights push out all that the kernels around it use, their code included.
//
// If ptxas finds a uniform register to add to `to`, it emits an illegal instruction, so that must
// come from whole_sum(). A test looks for that instruction in every image.
__device__ inline void copy_async_once(uint32_t to, const void* from, bool enabled) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "{ .reg .pred on; setp.ne.b32 on, %2, 0;"
      "@on cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %3; }" ::"r"(to),
      "l"(from), "r"(int{enabled}), "l"(policy)
      : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// __syncthreads(), but warps may come to it at different places in the code.
__device__ inline void sync_block() { asm volatile("bar.sync 0;" ::: "memory"); }

}  // namespace anyfp4::core::ptx
