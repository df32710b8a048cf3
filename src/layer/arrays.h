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

inline void require_aligned_rows_of_x(int64_t stride, bool on_gpu) {
  require(!on_gpu || stride % 8 == 0,
          "the rows of x must start at multiples of 16 bytes, but x_stride is {}", stride);
}

inline void require_shape_of_logits(int64_t tokens, int experts) {
  require(tokens >= 0 && tokens <= kMaxDimension, "tokens must be 0 to {}, not {}", kMaxDimension,
          tokens);
  require(experts >= 1 && experts <= kMaxExperts, "experts must be 1 to {}, not {}", kMaxExperts,
          experts);
}

// The bytes from the first element of a matrix to its last. A null one has none.
struct Extent {
  Extent(const void* data, int64_t rows, int64_t stride, int64_t width, int64_t element_bytes)
      : start(reinterpret_cast<uintptr_t>(data)),
        end(data == nullptr
                ? start
                : start + ((rows - 1) * (stride != 0 ? stride : width) + width) * element_bytes) {}

  bool overlaps(const Extent& other) const { return start < other.end && other.start < end; }

  uintptr_t start;
  uintptr_t end;
};

}  // namespace anyfp4::core
