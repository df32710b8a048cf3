// How activations are scaled for Blackwell's MMAs: x = row scale x block scale x code.
#pragma once

#include "format/fp8.h"
#include "format/types.h"

namespace anyfp4::core {

constexpr float kLargestFp4 = 6;

constexpr bool is_block_scaled(InputFormat input) { return input >= InputFormat::kMxfp8; }

// Of the block-scaled formats. E8M0 has all of FP32's exponents, and a NaN.
constexpr bool has_row_scale(InputFormat input) { return input == InputFormat::kNvfp4; }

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

// The least power of two that clips nothing.
constexpr float mx_block_scale(InputFormat input, float largest) {
  if (input == InputFormat::kMxfp8) return fp8_scale(largest, 0);
  // 6 is 1.5 x 2^2, and the addition carries into the exponent above 1.5.
  const auto exponent = static_cast<int>((std::bit_cast<uint32_t>(largest) + 0x3FFFFF) >> 23);
  return std::bit_cast<float>(std::max(exponent - 2, 1) << 23);
}

// A block's codes don't depend on the rest of its row, so a GEMM's epilogue can make them. For that
// a block first gets a *wide* scale, with FP32's exponent.
//
// E8M0 holds those as they are, and its rows need no scale. An NVFP4 row's scale is a fixed
// mantissa times the least power of two that brings its wide scales within E4M3. The mantissa is
// that of the checkpoint's static scale, so values are rounded as in calibration, but none is ever
// clipped.
class BlockScaling {
 public:
  // `static_scale` is 0 for none.
  constexpr BlockScaling(InputFormat input, float static_scale)
      : input_(input),
        mantissa_(input == InputFormat::kNvfp4
                      ? std::bit_cast<float>((std::bit_cast<uint32_t>(static_scale) & 0x7FFFFF) |
                                             std::bit_cast<uint32_t>(1.0F))
                      : 1),
        to_scale_(1 / (kLargestFp4 * mantissa_)) {}

  // Lets a kernel take one from the host, and still know its format.
  constexpr BlockScaling(InputFormat input, const BlockScaling& same)
      : input_(input),
        mantissa_(input == InputFormat::kNvfp4 ? same.mantissa_ : 1),
        to_scale_(same.to_scale_) {}

  // From a block's largest magnitude. One that isn't finite stays as it is.
  constexpr float wide(float largest) const {
    if (!(largest < INFINITY)) return largest;
    if (input_ != InputFormat::kNvfp4) return mx_block_scale(input_, largest);
    // To three bits, and to even. A normal number's reciprocal is finite.
    const auto bits = std::bit_cast<uint32_t>(largest * to_scale_);
    return std::bit_cast<float>(std::max((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20, 8U) << 20);
  }

  // What a block's values are divided by.
  constexpr float divisor(float wide) const { return mantissa_ * wide; }

  // What a row's wide scales are divided by, from the largest of them.
  constexpr float power(float widest) const {
    return input_ == InputFormat::kNvfp4 ? fp8_scale(widest, 0) : 1;
  }

  // Rounding saturates, and FP4 has no NaN, so these have to reach the output through the scale.
  constexpr float row_scale(float widest) const {
    return widest < INFINITY ? mantissa_ * power(widest) : widest;
  }

 private:
  InputFormat input_;
  float mantissa_;
  float to_scale_;
};

}  // namespace anyfp4::core
