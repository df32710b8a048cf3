#include "format/reference_quantized.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "format/block_scaled.h"
#include "format/numbers.h"

namespace anyfp4::core {

namespace {

// Errors in the input can lead a kernel to a neighbouring scale, so each is tried with none of its
// errors, and with all of them either way.
constexpr std::array kSharesOfError = {0.0, -1.0, 1.0};

std::array<float, 3> largest_of(std::span<const Bounded> values) {
  std::array<float, 3> largest{};
  for (const Bounded& x : values) {
    for (size_t i = 0; i < largest.size(); ++i) {
      largest[i] =
          std::max(largest[i], static_cast<float>(std::abs(x.value) + kSharesOfError[i] * x.error));
    }
  }
  return largest;
}

// Values of 16 bits often divide into exact ties. Reciprocals in FP32, which kernels use, decide
// which way those go.
double rounded(InputFormat input, const BlockScaling& scaling, double value, float row_scale,
               float largest_in_block) {
  const auto x = static_cast<float>(value);
  if (input == InputFormat::kFp8) return round_to_fp8(x * (1 / row_scale)) * row_scale;
  const float wide = scaling.wide(largest_in_block);
  const float code = x * (1 / scaling.divisor(wide));
  // In E4M3 only a scale that is subnormal there is rounded again.
  const float power = row_scale / scaling.divisor(1);
  const double scale = input == InputFormat::kNvfp4 ? round_to_fp8(wide / power) : wide;
  return (input == InputFormat::kMxfp8 ? round_to_fp8(code) : round_to_fp4(code)) * scale *
         row_scale;
}

}  // namespace

double quantize_activations(Values& row, InputFormat input, float static_scale) {
  if (input == InputFormat::k16Bit) return 1;
  const BlockScaling scaling(input, static_scale);
  std::array<float, 3> scales = largest_of(row);
  for (float& scale : scales) {
    scale = input == InputFormat::kFp8 ? fp8_scale(scale, static_scale)
                                       : scaling.row_scale(scaling.wide(scale));
  }
  const size_t block_size = is_block_scaled(input) ? block_of(input) : row.size();
  for (size_t first = 0; first < row.size(); first += block_size) {
    const std::span<Bounded> block = std::span(row).subspan(first, block_size);
    const std::array<float, 3> largest = largest_of(block);
    std::set<std::pair<float, float>> ways;
    for (const float scale : scales) {
      for (const float own : largest) ways.emplace(scale, is_block_scaled(input) ? own : 0);
    }
    for (Bounded& x : block) {
      const double value = rounded(input, scaling, x.value, scales[0], largest[0]);
      double error = 0;
      for (const auto& [scale, own] : ways) {
        error = std::max(
            {error, std::abs(rounded(input, scaling, x.value - x.error, scale, own) - value),
             std::abs(rounded(input, scaling, x.value + x.error, scale, own) - value)});
      }
      x = {value / scales[0], error / scales[0]};
    }
  }
  return scales[0];
}

double quantize_weights(const Weight& weight, int64_t expert, int64_t row,
                        std::span<double> dequantized) {
  const Matrix& matrix = weight.experts[expert];
  const auto [format, block, rows, columns] = weight.shape;
  float largest = 0;
  for (int64_t index = 0; index < columns / block; ++index) {
    const std::span<const double> own = dequantized.subspan(index * block, block);
    if (std::all_of(own.begin(), own.end(), [](double value) { return value == 0; })) continue;
    largest = std::max(largest, scale_value(format, matrix.scales.at(row, index)));
  }
  if (largest == 0) return 1;
  // The largest scale becomes 32 to 60 (NVFP4) or 64 (MXFP4), so that six times it fits.
  const double factor = std::ldexp(double{matrix.global_scale},
                                   std::ilogb(largest) - (format == Format::kNvfp4 ? 5 : 6));
  for (double& value : dequantized) value = round_to_fp8(value / factor);
  return factor;
}

// The accumulator aligns its terms to the largest, keeps 13 bits below that one's first, and cuts
// the rest off toward zero.
double fp8_accumulation_error(std::span<const double> weights, std::span<const Bounded> x) {
  // A kernel may start its sum at any group of 128 columns, and take a group's in any order.
  constexpr size_t kGroup = 128;
  constexpr double kLeastNormal = 0x1p-6;
  double sum = 0;
  double lowest = 0;
  double highest = 0;
  double within_group = 0;
  for (size_t first = 0; first < x.size(); first += kGroup) {
    double signed_sum = 0;
    double magnitude = 0;
    const size_t end = std::min(first + kGroup, x.size());
#pragma omp simd reduction(+ : signed_sum, magnitude)
    for (size_t k = first; k < end; ++k) {
      signed_sum += weights[k] * x[k].value;
      const double largest = std::abs(x[k].value) + x[k].error;
      // A subnormal is aligned as if it were the least normal number.
      const double aligned =
          std::max(std::abs(weights[k]), kLeastNormal) * std::max(largest, kLeastNormal);
      magnitude += weights[k] * largest == 0 ? 0 : aligned;
    }
    within_group = std::max(within_group, (magnitude + std::abs(signed_sum)) / 2);
    lowest = std::min(lowest, sum);
    highest = std::max(highest, sum);
    sum += signed_sum;
  }
  if (within_group == 0) return 0;
  const double unit = std::ldexp(1.0, std::ilogb(highest - lowest + within_group) - 13);

  double drift = 0;
  double squares = 0;
#pragma omp simd reduction(+ : drift, squares)
  for (size_t k = 0; k < x.size(); ++k) {
    const double units = weights[k] * x[k].value * (1 / unit);
    // A kernel may have another value for an input with an error, and lose up to a unit of that.
    const double lost =
        weights[k] * x[k].error != 0 ? std::copysign(1.0, units) : units - static_cast<int>(units);
    drift += lost;
    squares += lost * lost;
  }
  if (squares == 0) return 0;
  // Each MMA of 32 columns may also cut the sum that it was given, and the one that it returns.
  squares += 2 * std::ceil(static_cast<double>(x.size()) / kGroup) * 4;
  // Each loss lies between zero and its bound. By Hoeffding's inequality their sum is within four
  // times the bounds' norm of its mean, except with probability 3e-14.
  return unit * (std::abs(drift) + 4 * std::sqrt(squares));
}

}  // namespace anyfp4::core
