// Stores to global memory with a cache policy for L2; see cuda/tensor_map.h.
#pragma once

#include <cstdint>

namespace anyfp4::core::ptx {

__device__ inline void store_hinted(void* to, uint32_t v, uint64_t policy) {
  asm volatile("st.global.L2::cache_hint.b32 [%0], %1, %2;" ::"l"(to), "r"(v), "l"(policy));
}

__device__ inline void store_hinted(void* to, uint2 v, uint64_t policy) {
  asm volatile("st.global.L2::cache_hint.v2.b32 [%0], {%1, %2}, %3;" ::"l"(to), "r"(v.x), "r"(v.y),
               "l"(policy));
}

__device__ inline void store_hinted(void* to, uint4 v, uint64_t policy) {
  asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "r"(v.x),
               "r"(v.y), "r"(v.z), "r"(v.w), "l"(policy));
}

// Adds eight BF16 values to those in memory, each atomically. From SM90.
__device__ inline void add_bf16(void* to, uint4 v, uint64_t policy, bool enabled) {
  asm volatile(
      "{ .reg .pred on; setp.ne.b32 on, %6, 0;"
      "@on red.global.add.noftz.L2::cache_hint.v4.bf16x2 [%0], {%1, %2, %3, %4}, %5; }" ::"l"(to),
      "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(policy), "r"(int{enabled}));
}

}  // namespace anyfp4::core::ptx
