// Rounds a matrix to FP4.
#pragma once

#include <vector>

#include "checkpoint/float_weights.h"
#include "format/types.h"

namespace anyfp4::core {

// Part of a tensor of floats. Strides are in elements.
struct FloatMatrix {
  const FloatWeights* source = nullptr;
  int64_t first = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  std::vector<float> row(int64_t index) const {
    return source->floats(first + index * row_stride, columns, column_stride);
  }
};

// Refuses a NaN or an infinity.
float largest_magnitude(const FloatMatrix& matrix);

// For matrices that share it, whose largest magnitude is given.
float nvfp4_global_scale(float largest);

struct Encoded {
  std::vector<uint8_t> codes;   // [rows, columns / 2]
  std::vector<uint8_t> scales;  // [rows, columns / block]
};

// How an NVFP4 block gets its scale. kMax is the arithmetic of the dialect's own producer, which
// MXFP4 always has.
enum class Scales { kSearch, kMax };

// MXFP4 has no global scale.
Encoded encode(const FloatMatrix& matrix, Format format, Scales scales, float global_scale);

}  // namespace anyfp4::core
