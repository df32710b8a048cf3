// How activations are scaled for Blackwell's MMAs: x = row scale x block scale x code.
#pragma once

#include "format/fp8.h"
#include "format/types.h"

namespace anyfp4::core {

constexpr float kLargestFp4 = 6;

constexpr bool is_block_scaled(InputFormat input) { return input >= InputFormat::kMxfp8; }

template <typename Visitor>
auto visit_block_scaled(InputFormat input, Visitor visitor) {
  if (input == InputFormat::kMxfp8) return visitor.template operator()<InputFormat::kMxfp8>();
  if (input == InputFormat::kNvfp4) return visitor.template operator()<InputFormat::kNvfp4>();
  return visitor.template operator()<InputFormat::kMxfp4>();
}

// An MMA takes both operands' scales in one format, and blocks of one size.
constexpr Format weight_format(InputFormat input) {
  return input == InputFormat::kNvfp4 ? Format::kNvfp4 : Format::kMxfp4;
}
constexpr int block_of(InputFormat input) { return usual_block(weight_format(input)); }

// NVFP4's block scales are FP8, so the row's scale is the one that they would get as a row of FP8.
// E8M0 has the range of the input, and needs none.
constexpr float row_scale(InputFormat input, float largest, float static_scale) {
  return input == InputFormat::kNvfp4 ? fp8_scale(largest / kLargestFp4, static_scale) : 1;
}

// The least power of two that clips nothing.
constexpr float mx_block_scale(InputFormat input, float largest) {
  if (input == InputFormat::kMxfp8) return fp8_scale(largest, 0);
  // 6 is 1.5 x 2^2, and the addition carries into the exponent above 1.5.
  const auto exponent = static_cast<int>((std::bit_cast<uint32_t>(largest) + 0x3FFFFF) >> 23);
  return std::bit_cast<float>(std::max(exponent - 2, 1) << 23);
}

}  // namespace anyfp4::core
