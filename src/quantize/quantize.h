// From a 16-bit model to a weight-only one: NVFP4 in Model Optimizer's dialect, or MXFP4 in that of
// compressed-tensors. Only one matrix is in memory at a time.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

#include "format/types.h"

namespace anyfp4::core {

struct QuantizeSummary {
  int64_t matrices = 0;
  int64_t bytes_before = 0;
  int64_t bytes_after = 0;
  std::map<std::string, std::string> left;  // modules that stay as they are, and why
};

// Called before each of `total` tensors. It may throw, which leaves no output.
using QuantizeProgress = std::function<void(const std::string& tensor, size_t total)>;

// `out` must be missing or empty, and appears only when it is complete.
QuantizeSummary quantize_model(const std::filesystem::path& in, const std::filesystem::path& out,
                               Format format, const QuantizeProgress& progress);

}  // namespace anyfp4::core
