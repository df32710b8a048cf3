#include "quantize/encode.h"

#include <array>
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
  const float exact = largest / (kLargestFp4 * global_scale);
  const float ratio = exact == 0 ? 1 : std::clamp(exact, 0x1p-9F, kLargestFp8);
  if (ratio < 0x1p-6F) return static_cast<uint8_t>(std::lrint(ratio * 0x1p9F));
  return static_cast<uint8_t>(drop_bits(std::bit_cast<uint32_t>(ratio) - ((127U - 7) << 23), 20));
}

const std::array<float, 256>& scale_values(Format format) {
  static const auto tables = [] {
    std::array<std::array<float, 256>, 2> both{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      both[0][byte] = scale_value(Format::kNvfp4, byte);
      both[1][byte] = scale_value(Format::kMxfp4, byte);
    }
    return both;
  }();
  return tables[format == Format::kNvfp4 ? 0 : 1];
}

// Every CPU has vectors this wide, so all give the same bytes.
using Lanes = float __attribute__((vector_size(16)));
using Words = int32_t __attribute__((vector_size(16)));
constexpr int kLanes = 4;

Lanes load(const float* values) { return Lanes{values[0], values[1], values[2], values[3]}; }
Lanes magnitudes_of(Lanes x) { return std::bit_cast<Lanes>(std::bit_cast<Words>(x) & INT32_MAX); }

// Magnitudes on E2M1's grid. The last place of 2^22 times a magnitude's power of two is E2M1's step
// there, so adding that rounds it, with ties to even, and leaves a count of steps in the low bits.
struct Rounded {
  explicit Rounded(Lanes magnitudes) {
    const Lanes bounded = magnitudes < kLargestFp4 ? magnitudes : kLargestFp4;
    const auto power = std::bit_cast<Lanes>(std::bit_cast<Words>(bounded) & 0x7F800000);
    offset = (power > 1.0F ? power : 1.0F) * 0x1p22F;
    sum = bounded + offset;
  }

  Lanes values() const { return sum - offset; }

  // Each power of two above 1 has two codes before it.
  Words codes() const {
    const auto bits = std::bit_cast<Words>(sum);
    return (bits & 7) + 2 * ((bits >> 23) - (127 + 22));
  }

  Lanes offset;
  Lanes sum;
};

using Block = std::array<Lanes, usual_block(Format::kNvfp4) / kLanes>;

float squared_error(const Block& magnitudes, float scale) {
  const float inverse = 1 / scale;
  Lanes sums{};
  for (const Lanes& own : magnitudes) {
    const Lanes error = own * inverse - Rounded(own * inverse).values();
    sums += error * error;
  }
  return (sums[0] + sums[2] + (sums[1] + sums[3])) * scale * scale;
}

// Two bytes.
void store_codes(Lanes scaled, uint8_t* out) {
  // Adding zero drops the sign of a weight that is exactly -0, as the producers do.
  const Words signs = std::bit_cast<Words>(scaled + 0.0F) >> 28 & 8;
  const Words codes = Rounded(magnitudes_of(scaled)).codes() | signs;
  out[0] = static_cast<uint8_t>(codes[0] | codes[1] << 4);
  out[1] = static_cast<uint8_t>(codes[2] | codes[3] << 4);
}

// The best of nine scales around `first`, which makes the largest weight 6. Two steps down it is
// clipped a little. Four or five up it is 4, and then no weight falls in the gap between 4 and 6.
uint8_t searched_scale(std::span<const float> values, int first, float global_scale) {
  constexpr int kLargestByte = 0x7E;
  const std::array<float, 256>& scales = scale_values(Format::kNvfp4);
  Block magnitudes;
  for (size_t i = 0; i < magnitudes.size(); ++i) {
    magnitudes[i] = magnitudes_of(load(&values[i * kLanes])) / global_scale;
  }
  int best = first;
  float least = squared_error(magnitudes, scales[first]);
  for (int byte = std::max(first - 2, 1); byte <= std::min(first + 6, kLargestByte); ++byte) {
    if (byte == first) continue;
    const float error = squared_error(magnitudes, scales[byte]);
    best = error < least ? byte : best;
    least = std::min(least, error);
  }
  return static_cast<uint8_t>(best);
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
  if (!std::isfinite(largest)) refuse(matrix.source->tensor(), "it holds a NaN or an infinity");
  return largest;
}

float nvfp4_global_scale(float largest) {
  // Readers refuse a scale of zero, and the least block scale must not make it one.
  return std::max(largest / (kLargestFp4 * kLargestFp8), 0x1p-126F);
}

Encoded encode(const FloatMatrix& matrix, Format format, Scales scales, float global_scale) {
  const int block = usual_block(format);
  Encoded result{std::vector<uint8_t>(matrix.rows * matrix.columns / 2),
                 std::vector<uint8_t>(matrix.rows * matrix.columns / block)};
#pragma omp parallel for
  for (int64_t row = 0; row < matrix.rows; ++row) {
    const std::vector<float> values = matrix.row(row);
    for (int64_t column = 0; column < matrix.columns; column += block) {
      const std::span own = std::span(values).subspan(column, block);
      const auto largest = std::bit_cast<float>(largest_bits(own));
      const bool nvfp4 = format == Format::kNvfp4;
      uint8_t byte = nvfp4 ? nvfp4_scale(largest, global_scale) : mxfp4_scale(largest);
      if (nvfp4 && scales == Scales::kSearch) byte = searched_scale(own, byte, global_scale);
      const float scale = scale_values(format)[byte] * global_scale;
      const int64_t first = row * matrix.columns + column;
      result.scales[first / block] = byte;
      for (int i = 0; i < block; i += kLanes) {
        store_codes(load(&own[i]) / scale, &result.codes[(first + i) / 2]);
      }
    }
  }
  return result;
}

}  // namespace anyfp4::core
