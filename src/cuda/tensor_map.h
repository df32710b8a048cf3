// Descriptions of tensors for TMA, which fills whatever lies outside with zeros.
//
// They are written in place, since the driver needs them aligned to 64 bytes. In `map = make()`,
// GCC 12 aligns the result to only 16, as it does for a struct that holds one.
#pragma once

#include <cuda.h>

#include <array>
#include <initializer_list>

#include "pack/packed.h"

namespace anyfp4::core {

// TMA counts tiles and scales in units of 8 bytes, to allow long boxes, and all else in units of 2.
struct Dimension {
  int64_t size;
  int64_t stride_bytes;
  int box;
};

// The first dimension is the contiguous one. Call DeviceScope::bind_context() first.
void map_tensor(CUtensorMap& map, const void* data, std::initializer_list<Dimension> dimensions,
                CUtensorMapSwizzle swizzle);

// [experts x strips][a strip's bytes]
void map_weights(CUtensorMap& map, const Packed& weights, int experts, int box_rows,
                 int box_columns);

// For the Blackwell layout, [experts][rows][codes] and [experts][128 rows][their scales]. A box has
// 128 rows, and their codes are swizzled.
void map_bands(std::array<CUtensorMap, 2>& maps, const Packed& weights, int experts,
               int box_columns);

// Cache policies for L2. The values are what Hopper's createpolicy gives.
constexpr uint64_t kEvictFirst = 0x12F0000000000000;
constexpr uint64_t kEvictNormally = 0x1000000000000000;
constexpr uint64_t kEvictLast = 0x14F0000000000000;

// For TMA's loads of weights that so many tiles of tokens read. Those that are read once shouldn't
// push anything else out of L2.
constexpr uint64_t cache_policy_for(int tiles) { return tiles == 1 ? kEvictFirst : kEvictNormally; }

}  // namespace anyfp4::core
