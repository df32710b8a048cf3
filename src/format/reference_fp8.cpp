#include "format/reference_fp8.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "format/fp8.h"
#include "format/numbers.h"

namespace anyfp4::core {

double quantize_activations(Values& row, float static_scale) {
  const auto scale_if = [&](double share_of_error) {
    double largest = 0;
    for (const Bounded& x : row) {
      largest = std::max(largest, std::abs(x.value) + share_of_error * x.error);
    }
    return fp8_scale(static_cast<float>(largest), static_scale);
  };
  const auto rounded = [](double value, float scale) {
    return round_to_fp8(static_cast<float>(value) * (1 / scale)) * scale;
  };
  // An error in the row's largest value can lead a kernel to a neighbouring scale.
  const float scale = scale_if(0);
  const std::array scales = {scale_if(-1), scale, scale_if(1)};
  for (Bounded& x : row) {
    const double value = rounded(x.value, scale);
    double error = 0;
    for (const float other : scales) {
      error = std::max({error, std::abs(rounded(x.value - x.error, other) - value),
                        std::abs(rounded(x.value + x.error, other) - value)});
    }
    x = {value / scale, error / scale};
  }
  return scale;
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
    for (size_t k = first; k < std::min(first + kGroup, x.size()); ++k) {
      const double product = weights[k] * x[k].value;
      signed_sum += product;
      // A subnormal is aligned as if it were the least normal number.
      magnitude += product == 0 ? 0
                                : std::max(std::abs(weights[k]), kLeastNormal) *
                                      std::max(std::abs(x[k].value), kLeastNormal);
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
  for (size_t k = 0; k < x.size(); ++k) {
    const double units = weights[k] * x[k].value * (1 / unit);
    const double lost = units - static_cast<int>(units);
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
