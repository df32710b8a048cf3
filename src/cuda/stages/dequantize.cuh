// From FP4 codes and stored scales to BF16 or FP16 MMA operands, exactly.
//
// Copying an E2M1 code's sign and three magnitude bits to the right places of a wider float gives
// its value times a power of two, 0.5 included, since that is a subnormal in both. One packed
// multiply then applies the block's scale, raised as far as it will go to cancel that power. What
// is left over, sums_factor(), goes to the epilogue.
#pragma once

#include "cuda/ptx/math.cuh"
#include "pack/packed.h"

namespace anyfp4::core {

// Turns a word into four pairs: pair i is (nibble i, nibble i + 4), times 2^-126 in BF16 and 2^-14
// in FP16. A sign and its magnitude need different shifts, but two nibbles can share each merge of
// the two, which makes it 11 instructions for 8 weights.
template <typename T>
__device__ inline void place_codes(uint32_t word, uint32_t (&pairs)[4]) {
  if constexpr (kIsBf16<T>) {
    // s000 000m mm00 0000. Each merge leaves one nibble in place, and another 4 bits lower.
    constexpr uint32_t kValue = 0x81C081C0;
    constexpr uint32_t kMagnitudes = 0x01FC01FC;
    const uint32_t low = ptx::select_bits(kMagnitudes, word << 2, word << 8);
    const uint32_t high = ptx::select_bits(kMagnitudes, word >> 6, word);
    pairs[0] = low << 4 & kValue;
    pairs[1] = low & kValue;
    pairs[2] = high << 4 & kValue;
    pairs[3] = high & kValue;
  } else {
    // s000 mmm0 0000 0000. Each merge leaves one nibble in place, and another 8 bits lower.
    constexpr uint32_t kValue = 0x8E008E00;
    constexpr uint32_t kSigns = 0x80808080;
    const uint32_t even = ptx::select_bits(kSigns, word << 4, word << 1);
    const uint32_t odd = ptx::select_bits(kSigns, word, word >> 3);
    pairs[0] = even << 8 & kValue;
    pairs[1] = odd << 8 & kValue;
    pairs[2] = even & kValue;
    pairs[3] = odd & kValue;
  }
}

// In a word of plain nibbles each byte is a pair of neighbours. Swapping nibbles 1 and 3 with 4
// and 6 lets place_codes() return bytes 0, 2, 1 and 3 as its pairs.
__device__ inline uint32_t split_pairs(uint32_t word) {
  return ptx::select_bits(0x0F0F0000, word << 12, ptx::select_bits(0x0000F0F0, word >> 12, word));
}

// Decodes two stored scales at once: to scale x 2^119 (NVFP4) or x 2^127 (MXFP4) in BF16, and to
// scale x 2^7 or x 2^15 in FP16. The formats differ only in constants, so they share kernels.
template <typename T, typename L>
class ScaleDecoder {
 public:
  __device__ explicit ScaleDecoder(ScaleCode code) {
    constexpr int kMantissaBits = kIsBf16<T> ? 7 : 10;
    constexpr uint32_t kBothHalves = 0x00010001;
    const bool mxfp4 = code == ScaleCode::kE8M0;
    // The byte's exponent lands on the float's, and an addition sets the bias.
    step_ = 1U << (mxfp4 ? kMantissaBits : kMantissaBits - 3);
    constexpr int kTop = kIsBf16<T> ? 254 : 30;
    constexpr int kNvfp4Bias = kRawE4M3 ? 0 : kTop - top_exponent(ScaleCode::kE5M3);
    const int bias = mxfp4 ? kTop - top_exponent(ScaleCode::kE8M0) : kNvfp4Bias;
    offset_ = static_cast<uint32_t>(bias) * (kBothHalves << kMantissaBits);
    // E4M3 has subnormals, so its bias takes multiplies: 2^127 x 2^112 in BF16, 2^15 in FP16.
    constexpr uint32_t kOne = (kIsBf16<T> ? 127 : 15) * kBothHalves << kMantissaBits;
    raise_[0] = mxfp4 ? kOne : 2 * kOne;
    raise_[1] = mxfp4 ? kOne : (127 + 112) * kBothHalves << kMantissaBits;
  }

  // Bytes 2 * index and 2 * index + 1 of `bytes`.
  __device__ uint32_t operator()(uint32_t bytes, int index) const {
    uint32_t pair = __byte_perm(bytes, 0, index == 0 ? 0x4140 : 0x4342) * step_ + offset_;
    if constexpr (kRawE4M3) pair = ptx::multiply<T>(pair, raise_[0]);
    if constexpr (kRawE4M3 && kIsBf16<T>) pair = ptx::multiply<T>(pair, raise_[1]);
    return pair;
  }

 private:
  static constexpr bool kRawE4M3 = scale_code(Format::kNvfp4, L::kLayout) == ScaleCode::kE4M3;

  uint32_t step_;
  uint32_t offset_;
  uint32_t raise_[2];
};

// An MMA's A operand from two placed pairs of row g, two of row g + 8, and the rows' two scales.
template <typename T>
__device__ inline void scale_operand(uint32_t (&a)[4], const uint32_t* upper, const uint32_t* lower,
                                     uint32_t scales) {
  a[0] = ptx::multiply<T>(upper[0], ptx::broadcast<T>(scales, 0));
  a[1] = ptx::multiply<T>(lower[0], ptx::broadcast<T>(scales, 1));
  a[2] = ptx::multiply<T>(upper[1], ptx::broadcast<T>(scales, 0));
  a[3] = ptx::multiply<T>(lower[1], ptx::broadcast<T>(scales, 1));
}

}  // namespace anyfp4::core
