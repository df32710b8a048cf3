// Stores to global memory with a cache policy for L2; see cuda/tensor_map.h.
#pragma once

#include <cstdint>

namespace anyfp4::core::ptx {

#define ANYFP4_STORE(form, values, ...)                                                     \
  asm volatile("{ .reg .pred on; setp.ne.b32 on, %2, 0; @on st.global.L2::cache_hint." form \
               " [%0], " values ", %1; }" ::"l"(to),                                        \
               "l"(policy), "r"(int{enabled}), __VA_ARGS__)

__device__ inline void store_hinted(void* to, uint8_t v, uint64_t policy, bool enabled = true) {
  ANYFP4_STORE("b8", "%3", "h"(uint16_t{v}));
}

__device__ inline void store_hinted(void* to, uint16_t v, uint64_t policy, bool enabled = true) {
  ANYFP4_STORE("b16", "%3", "h"(v));
}

__device__ inline void store_hinted(void* to, uint32_t v, uint64_t policy, bool enabled = true) {
  ANYFP4_STORE("b32", "%3", "r"(v));
}

__device__ inline void store_hinted(void* to, uint2 v, uint64_t policy, bool enabled = true) {
  ANYFP4_STORE("v2.b32", "{%3, %4}", "r"(v.x), "r"(v.y));
}

__device__ inline void store_hinted(void* to, uint4 v, uint64_t policy, bool enabled = true) {
  ANYFP4_STORE("v4.b32", "{%3, %4, %5, %6}", "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

#undef ANYFP4_STORE

// Adds eight BF16 values to those in memory, each atomically. From SM90.
__device__ inline void add_bf16(void* to, uint4 v, uint64_t policy, bool enabled) {
  asm volatile(
      "{ .reg .pred on; setp.ne.b32 on, %6, 0;"
      "@on red.global.add.noftz.L2::cache_hint.v4.bf16x2 [%0], {%1, %2, %3, %4}, %5; }" ::"l"(to),
      "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(policy), "r"(int{enabled}));
}

}  // namespace anyfp4::core::ptx
