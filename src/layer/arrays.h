// Checks of the arrays that a caller passes.
#pragma once

#include "base/error.h"
#include "format/weight.h"

namespace anyfp4::core {

inline void require_array(const char* name, const void* pointer, int64_t alignment) {
  require(pointer != nullptr, "{} must not be null", name);
  require(reinterpret_cast<uintptr_t>(pointer) % alignment == 0,
          "{} must start at a multiple of {} bytes", name, alignment);
}

inline void require_stride(const char* name, int64_t stride, int64_t width) {
  require(stride == 0 || (stride >= width && stride <= kMaxDimension),
          "{} is {}, but a row has {} elements", name, stride, width);
}

// The bytes from the first element of a matrix to its last.
struct Extent {
  Extent(const void* data, int64_t rows, int64_t stride, int64_t width, int64_t element_bytes)
      : start(reinterpret_cast<uintptr_t>(data)),
        end(start + ((rows - 1) * (stride != 0 ? stride : width) + width) * element_bytes) {}

  bool overlaps(const Extent& other) const { return start < other.end && other.start < end; }

  uintptr_t start;
  uintptr_t end;
};

}  // namespace anyfp4::core
