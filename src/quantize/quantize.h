// From a 16-bit or FP8 model to a weight-only one: NVFP4 in Model Optimizer's dialect, or MXFP4 in
// that of compressed-tensors. Only one matrix is in memory at a time.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

#include "quantize/encode.h"

namespace anyfp4::core {

struct Recipe {
  Format format = Format::kNvfp4;
  Scales scales = Scales::kSearch;
  std::vector<std::string> ignore;  // globs, as in filter.h
  std::vector<std::string> only;
};

struct QuantizeSummary {
  int64_t matrices = 0;
  int64_t bytes_before = 0;
  int64_t bytes_after = 0;
  std::map<std::string, std::string> left;  // all with rows and columns that stays, and why
};

// Called before each of `total` tensors. It may throw, which leaves no output.
using QuantizeProgress = std::function<void(const std::string& tensor, size_t total)>;

// `out` must be missing or empty, and appears only when it is complete.
QuantizeSummary quantize_model(const std::filesystem::path& in, const std::filesystem::path& out,
                               const Recipe& recipe, const QuantizeProgress& progress);

}  // namespace anyfp4::core
