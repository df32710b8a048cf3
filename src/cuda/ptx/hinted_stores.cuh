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

}  // namespace anyfp4::core::ptx
