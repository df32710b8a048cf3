#include "quantize/encode.h"

#include <span>

#include "format/block_scaled.h"
#include "format/numbers.h"

namespace anyfp4::core {
namespace {

// Magnitudes are ordered as their bits are, and NaNs come last.
uint32_t largest_bits(std::span<const float> values) {
  uint32_t bits = 0;
  for (const float value : values)
    bits = std::max(bits, std::bit_cast<uint32_t>(value) & INT32_MAX);
  return bits;
}

// As Model Optimizer: the nearest E4M3 value but never zero, and 1 for a block of zeros.
uint8_t nvfp4_scale(float largest, float global_scale) {
  const float ratio = largest / (kLargestFp4 * global_scale);
  const double scale = round_to_fp8(ratio == 0 ? 1 : std::max(ratio, 0x1p-9F));
  // In units of its last place, a subnormal is its mantissa and a normal number 8 more.
  const int exponent = std::max(std::ilogb(scale), -6);
  return static_cast<uint8_t>(8 * (exponent + 6) +
                              static_cast<int>(std::ldexp(scale, 3 - exponent)));
}

// As compressed-tensors: the largest, rounded to one bit of mantissa, becomes 4 or 6. So values
// between 6 and 7 clip, which costs less than giving the whole block a coarser scale.
uint8_t mxfp4_scale(float largest) {
  const auto exponent = static_cast<int>((std::bit_cast<uint32_t>(largest) + 0x200000) >> 23);
  return static_cast<uint8_t>(std::max(exponent - 2, 0));
}

}  // namespace

float largest_magnitude(const FloatMatrix& matrix) {
  uint32_t bits = 0;
#pragma omp parallel for reduction(max : bits)
  for (int64_t row = 0; row < matrix.rows; ++row)
    bits = std::max(bits, largest_bits(matrix.row(row)));
  const auto largest = std::bit_cast<float>(bits);
  if (!std::isfinite(largest)) refuse(*matrix.tensor, "it holds a NaN or an infinity");
  return largest;
}

float nvfp4_global_scale(float largest) {
  // Readers refuse a scale of zero, and the least block scale must not make it one.
  return std::max(largest / (kLargestFp4 * kLargestFp8), 0x1p-126F);
}

Encoded encode(const FloatMatrix& matrix, Format format, float global_scale) {
  const int block = usual_block(format);
  Encoded result{std::vector<uint8_t>(matrix.rows * matrix.columns / 2),
                 std::vector<uint8_t>(matrix.rows * matrix.columns / block)};
#pragma omp parallel for
  for (int64_t row = 0; row < matrix.rows; ++row) {
    const std::vector<float> values = matrix.row(row);
    for (int64_t column = 0; column < matrix.columns; column += block) {
      const std::span own = std::span(values).subspan(column, block);
      const auto largest = std::bit_cast<float>(largest_bits(own));
      const uint8_t byte =
          format == Format::kNvfp4 ? nvfp4_scale(largest, global_scale) : mxfp4_scale(largest);
      const float scale = scale_value(format, byte) * global_scale;
      const int64_t first = row * matrix.columns + column;
      result.scales[first / block] = byte;
      for (int i = 0; i < block; ++i) {
        // Adding zero drops the sign of a weight that is exactly -0, as the producers do.
        result.codes[(first + i) / 2] |= e2m1_code(own[i] / scale + 0.0F) << i % 2 * 4;
      }
    }
  }
  return result;
}

}  // namespace anyfp4::core
