// The number formats, written from their definitions rather than for speed.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "base/math.h"
#include "format/types.h"

namespace anyfp4::core {

// 0, 0.5, 1, 1.5, 2, 3, 4 and 6, negated by bit 3.
constexpr float e2m1_value(uint32_t code) {
  const uint32_t exponent = code >> 1 & 3;
  const uint32_t mantissa = code & 1;
  const uint32_t halves = exponent == 0 ? mantissa : (2 + mantissa) << (exponent - 1);
  return static_cast<float>(halves) * ((code & 8) != 0 ? -0.5F : 0.5F);
}

// The nearest E2M1 code, with ties to even. It saturates, and a NaN becomes 6, as in hardware.
ANYFP4_HOST_DEVICE inline uint32_t e2m1_code(float value) {
  if (value != value) return 7;
  const float magnitude = fabsf(value);
  uint32_t code = 0;
  for (uint32_t below = 0; below < 7; ++below) {
    const float middle = (e2m1_value(below) + e2m1_value(below + 1)) / 2;
    code += (below % 2 == 0 ? magnitude > middle : magnitude >= middle) ? 1 : 0;
  }
  return code | std::bit_cast<uint32_t>(value) >> 31 << 3;
}

// A block scale has no sign, and the NaN codes are refused when a layer is made.
constexpr bool is_legal_scale(Format format, uint32_t byte) {
  return byte < (format == Format::kNvfp4 ? 0x7FU : 0xFFU);
}

// The value of a legal scale byte, E4M3 or E8M0. FP32 holds each exactly: 2^-127 is a subnormal.
ANYFP4_HOST_DEVICE inline float scale_value(Format format, uint32_t byte) {
  if (format == Format::kMxfp4) return ldexpf(1, static_cast<int>(byte) - 127);
  const int exponent = static_cast<int>(byte >> 3);
  const auto mantissa = static_cast<float>(byte & 7);
  return exponent == 0 ? ldexpf(mantissa, -9) : ldexpf(8 + mantissa, exponent - 10);
}

ANYFP4_HOST_DEVICE inline float e4m3_value(uint32_t byte) {
  if ((byte & 0x7F) == 0x7F) return NAN;
  return scale_value(Format::kNvfp4, byte & 0x7F) * (byte > 0x7F ? -1.0F : 1.0F);
}

// The nearest E4M3 value, with ties to even. It saturates.
inline double round_to_fp8(double value) {
  if (value == 0 || std::isnan(value)) return value;
  const double bounded = std::clamp(value, -448.0, 448.0);
  const double step = std::ldexp(1.0, std::max(std::ilogb(bounded), -6) - 3);
  return std::nearbyint(bounded / step) * step;
}

// The same for E2M1.
inline double round_to_fp4(double value) {
  if (value == 0 || std::isnan(value)) return value;
  const double bounded = std::clamp(value, -6.0, 6.0);
  const double step = std::ldexp(1.0, std::max(std::ilogb(bounded), 0) - 1);
  return std::nearbyint(bounded / step) * step;
}

inline float bf16_value(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline float fp16_value(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const auto mantissa = static_cast<float>(bits & 1023);
  const float special = mantissa == 0 ? INFINITY : NAN;
  const float magnitude = exponent == 31 ? special
                          : exponent == 0
                              ? mantissa * 0x1p-24F
                              : (1024 + mantissa) * 0x1p-25F * static_cast<float>(1 << exponent);
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

// Drops `count` low bits, rounding to nearest with ties to even.
constexpr uint32_t drop_bits(uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

inline uint16_t bf16_bits(float value) {
  return std::isnan(value) ? 0x7FC0 : drop_bits(std::bit_cast<uint32_t>(value), 16);
}

inline uint16_t fp16_bits(float value) {
  if (std::isnan(value)) return 0x7E00;
  const uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::fabs(value);
  if (magnitude < 0x1p-14F) return sign | std::lrint(magnitude * 0x1p24F);
  const uint32_t rebiased = std::bit_cast<uint32_t>(magnitude) - ((127U - 15) << 23);
  return sign | std::min(drop_bits(rebiased, 13), 0x7C00U);
}

// Element access to host arrays of BF16, FP16 or FP32.
inline float load_float(const void* array, Dtype dtype, int64_t index) {
  if (dtype == Dtype::kFp32) return static_cast<const float*>(array)[index];
  const uint16_t bits = static_cast<const uint16_t*>(array)[index];
  return dtype == Dtype::kBf16 ? bf16_value(bits) : fp16_value(bits);
}

inline void store_float(void* array, Dtype dtype, int64_t index, float value) {
  if (dtype == Dtype::kFp32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<uint16_t*>(array)[index] =
        dtype == Dtype::kBf16 ? bf16_bits(value) : fp16_bits(value);
  }
}

inline float round_to(Dtype dtype, float value) {
  if (dtype == Dtype::kFp32) return value;
  return dtype == Dtype::kBf16 ? bf16_value(bf16_bits(value)) : fp16_value(fp16_bits(value));
}

}  // namespace anyfp4::core
