// The vocabulary that every part of the library shares.
#pragma once

#include <cstdint>

namespace anyfp4::core {

enum class Format { kNvfp4, kMxfp4 };

// The lowest activation precision that a caller allows, from the widest to the narrowest.
enum class Precision { kA16, kA8, kA4 };

// In the order of anyfp4_dtype.
enum class Dtype { kBf16, kFp16, kFp32, kInt32, kInt64 };

constexpr int64_t bytes_of(Dtype dtype) {
  return dtype == Dtype::kInt64 ? 8 : dtype == Dtype::kBf16 || dtype == Dtype::kFp16 ? 2 : 4;
}

constexpr int usual_block(Format format) { return format == Format::kNvfp4 ? 16 : 32; }

// How a router turns logits into scores.
enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

// How packed weights lie in memory; see pack/layout.h.
enum class Layout { kTiled, kBlackwell, kPanel };

}  // namespace anyfp4::core
