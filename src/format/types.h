// The vocabulary that every part of the library shares.
#pragma once

#include <compare>
#include <cstdint>

namespace anyfp4::core {

enum class Format { kNvfp4, kMxfp4 };

// The lowest activation precision that a caller allows, from the widest to the narrowest.
enum class Precision { kA16, kA8, kA4 };

// What a GEMM's activations are rounded to. FP8 has a scale for each row (format/fp8.h), and the
// last three one for each block (format/block_scaled.h).
enum class InputFormat { k16Bit, kFp8, kMxfp8, kNvfp4, kMxfp4 };

constexpr Precision precision_of(InputFormat input) {
  if (input == InputFormat::k16Bit) return Precision::kA16;
  return input <= InputFormat::kMxfp8 ? Precision::kA8 : Precision::kA4;
}

constexpr int bits_of(InputFormat input) { return 16 >> static_cast<int>(precision_of(input)); }

// All that the reference must know about a kernel.
struct Arithmetic {
  InputFormat input = InputFormat::k16Bit;
  bool bf16_sums = false;  // each GEMM's result, with its scales and bias, is rounded to BF16
  bool rounds_partials = input != InputFormat::k16Bit;  // see has_bf16_partials()
  // Each slot's weighted output is rounded to BF16 instead, and added to the output in any order.
  bool atomic_sum = false;

  auto operator<=>(const Arithmetic&) const = default;
};

// In the order of anyfp4_dtype.
enum class Dtype { kBf16, kFp16, kFp32, kInt32, kInt64 };

constexpr int64_t bytes_of(Dtype dtype) {
  return dtype == Dtype::kInt64 ? 8 : dtype == Dtype::kBf16 || dtype == Dtype::kFp16 ? 2 : 4;
}

constexpr int usual_block(Format format) { return format == Format::kNvfp4 ? 16 : 32; }

// Whether an expert's output waits for the weighted sum in BF16, rather than in FP32, as in any
// BF16 model. FP16 has too little range, and BF16 would cost it three bits.
constexpr bool has_bf16_partials(Arithmetic arithmetic, Dtype dtype) {
  return arithmetic.bf16_sums || (arithmetic.rounds_partials && dtype == Dtype::kBf16);
}

// How a router turns logits into scores.
enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

// How packed weights lie in memory; see pack/layout.h.
enum class Layout { kTiled, kBlackwell, kPanel };

}  // namespace anyfp4::core
