// How a row of activations is scaled to FP8 (E4M3): x = scale x round(x x (1 / scale)).
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace anyfp4::core {

constexpr float kLargestFp8 = 448;

// A checkpoint's static scale (0 for none) is used where it clips nothing and leaves the row's
// largest magnitude at least seven binades above FP8's subnormals.
//
// Otherwise the scale is the least power of two that clips nothing. FP8 is floating point, so that
// is as accurate as largest / 448. It also scales exactly, and how one value is rounded then
// doesn't hang on the last bits of another.
constexpr float fp8_scale(float largest, float static_scale) {
  if (largest >= 2 * static_scale && largest <= kLargestFp8 * static_scale && static_scale > 0) {
    return static_scale;
  }
  // 448 is 1.75 x 2^8, and the addition carries into the exponent above 1.75.
  const auto exponent = static_cast<int>((std::bit_cast<uint32_t>(largest) + 0x1FFFFF) >> 23);
  return std::bit_cast<float>(std::max(exponent - 8, 1) << 23);
}

// Rounding saturates, so an infinity has to reach the output through the scale.
constexpr float reported_fp8_scale(float largest, float scale) {
  return largest == INFINITY ? largest : scale;
}

}  // namespace anyfp4::core
