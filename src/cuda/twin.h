// SM120's block-scaled MMA, spelled out in plain arithmetic. An H100 runs it in the instruction's
// place, and the tests check it on the CPU against CuTe's layouts.
//
// With g = lane / 4, t = lane % 4, and E elements to a register, the lowest first:
//   a[r]      row g + 8 (r % 2), from column E t + 4 E (r / 2)
//   b[r]      token g,           from column E t + 4 E r
//   a_scales  row g + 8 (t % 2), in the lanes whose t / 2 is named. Byte s is for block s
//   b_scales  token g, in the lanes whose t is named
//   sums[r]   row g + 8 (r / 2), token 2 t + r % 2
// So a lane's scales are not those of its own codes. FP4 has E = 8. Beside FP8, E = 4, and a weight
// is bits 5 to 2 of a byte.
#pragma once

#include <array>

#include "format/block_scaled.h"
#include "format/numbers.h"

namespace anyfp4::core::twin {

// A lane's operands.
using Fragments = std::array<uint32_t, 8>;
constexpr int kA = 0;
constexpr int kB = 4;
constexpr int kAScales = 6;
constexpr int kBScales = 7;

struct ScaleLanes {
  int a_pair = 0;
  int b = 0;
};

// Puts a code's bits where a float's exponent meets its mantissa. That is off only by the
// difference of the two biases, for subnormals too. It takes no branch, since decoding is most of a
// twin's work.
template <int kExponentBits, int kMantissaBits>
ANYFP4_HOST_DEVICE float small_float(uint32_t code) {
  constexpr int kBits = kExponentBits + kMantissaBits;
  constexpr uint32_t kBias = (1U << (kExponentBits - 1)) - 1;
  const uint32_t magnitude = code & ((1U << kBits) - 1);
  return std::bit_cast<float>(code >> kBits << 31 | magnitude << (23 - kMantissaBits)) *
         std::bit_cast<float>((254 - kBias) << 23);
}

// What the hardware doesn't define is a NaN here, so that no test can pass on it.
template <InputFormat kInput>
struct Decoded {
  static constexpr bool kFp8 = kInput == InputFormat::kMxfp8;
  static constexpr int kElements = kFp8 ? 4 : 8;

  ANYFP4_HOST_DEVICE static float weight(uint32_t word, int index) {
    if (!kFp8) return small_float<2, 1>(word >> 4 * index);
    const uint32_t byte = word >> 8 * index & 255;
    return (byte & 0xC3) != 0 ? NAN : small_float<2, 1>(byte >> 2);
  }

  ANYFP4_HOST_DEVICE static float input(uint32_t word, int index) {
    if (!kFp8) return weight(word, index);
    const uint32_t byte = word >> 8 * index;
    return (byte & 0x7F) == 0x7F ? NAN : small_float<4, 3>(byte);
  }

  ANYFP4_HOST_DEVICE static double scale(uint32_t word, int index) {
    const uint32_t byte = word >> 8 * index & 255;
    constexpr Format kFormat = weight_format(kInput);
    if (!is_legal_scale(kFormat, byte)) return NAN;
    return kFormat == Format::kNvfp4 ? small_float<4, 3>(byte) : scale_value(kFormat, byte);
  }
};

// Returns one lane's new sums. `read(fragment, lane)` gives any lane's register.
template <InputFormat kInput, typename Read>
ANYFP4_HOST_DEVICE std::array<float, 4> twin_mma(std::array<float, 4> sums, int lane, Read read,
                                                 ScaleLanes lanes = {}) {
  using Values = Decoded<kInput>;
  const int row_lanes = lane / 4 * 4;
  const std::array token_lanes = {lane % 4 * 8, lane % 4 * 8 + 4};
  const std::array a_scales = {read(kAScales, row_lanes + 2 * lanes.a_pair),
                               read(kAScales, row_lanes + 2 * lanes.a_pair + 1)};
  const std::array b_scales = {read(kBScales, token_lanes[0] + lanes.b),
                               read(kBScales, token_lanes[1] + lanes.b)};
  std::array<double, 4> totals = {sums[0], sums[1], sums[2], sums[3]};
  const auto add = [&](int t, int half) {
    const int block = Values::kElements * (t + 4 * half) / block_of(kInput);
    const std::array a = {read(kA + 2 * half, row_lanes + t),
                          read(kA + 2 * half + 1, row_lanes + t)};
    const std::array b = {read(kB + half, token_lanes[0] + t), read(kB + half, token_lanes[1] + t)};
    for (int r = 0; r < 4; ++r) {
      float exact = 0;
      for (int i = 0; i < Values::kElements; ++i) {
        exact += Values::weight(a[r / 2], i) * Values::input(b[r % 2], i);
      }
      totals[r] +=
          exact * Values::scale(a_scales[r / 2], block) * Values::scale(b_scales[r % 2], block);
    }
  };
  for (int t = 0; t < 4; ++t) {
    add(t, 0);
    add(t, 1);
  }
  for (int r = 0; r < 4; ++r) sums[r] = static_cast<float>(totals[r]);
  return sums;
}

}  // namespace anyfp4::core::twin
