// A kernel's parameters are new at each launch, so the first read of each 64 bytes goes to L2. A
// warp meets those misses one after another, some of them in its epilogue. So a warp with time to
// spare sends for all of them at once.
#pragma once

#include <cstdint>

namespace anyfp4::core {

// For a __grid_constant__, from byte kFirst on.
template <int kFirst = 0, typename Params>
__device__ inline void fetch_params(const Params& params) {
  constexpr uint32_t kLastWord = (sizeof(Params) - kFirst) / 4 - 1;
  // Zero, but ptxas can't tell. A load from an address in a register doesn't hold up the next.
  const uint32_t zero = (threadIdx.x + threadIdx.y) >> 20;
  const auto* words = reinterpret_cast<const uint32_t*>(&params) + kFirst / 4 + zero;
  uint32_t all = 0;
#pragma unroll
  for (uint32_t i = 0; i < kLastWord + 16; i += 16) all ^= words[min(i, kLastWord)];
  // ptxas drops loads that nothing uses. This use does no harm, even if it comes true.
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %0, 0x5EED1E55; @p prefetch.global.L2 [%1]; }" ::"r"(all),
      "l"(uint64_t{0}));
}

}  // namespace anyfp4::core
