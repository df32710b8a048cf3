// Descriptions of tensors for TMA, which fills whatever lies outside with zeros.
#pragma once

#include <cuda.h>

#include <initializer_list>

#include "pack/packed.h"

namespace anyfp4::core {

// TMA counts weights in units of 8 bytes, to allow long boxes, and all else in units of 2.
struct Dimension {
  int64_t size;
  int64_t stride_bytes;
  int box;
};

// The first dimension is the contiguous one. Call DeviceScope::bind_context() first.
CUtensorMap map_of(const void* data, std::initializer_list<Dimension> dimensions,
                   CUtensorMapSwizzle swizzle);

// [experts x strips][a strip's bytes]
CUtensorMap map_of_weights(const Packed& weights, int experts, int box_rows, int box_columns);

}  // namespace anyfp4::core
