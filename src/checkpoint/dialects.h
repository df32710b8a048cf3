// The ways that producers write FP4. Each dialect's file has two halves: one reads what the config
// declares, and one recognizes tensors. Formats always come from the tensors where there are any,
// so every dialect's recognizer sees every checkpoint; exclusion lists are often incomplete.
#pragma once

#include <functional>
#include <optional>

#include "checkpoint/config.h"
#include "checkpoint/scanner.h"

namespace anyfp4::core {

struct Scheme {
  Format format = Format::kNvfp4;
  int block = 16;
  Precision precision = Precision::kA16;
};

struct Quantization {
  std::string dialect;
  // What the config declares for a module; empty if not FP4.
  std::function<std::optional<Scheme>(const std::string& module)> scheme_of;
};

// Refuses a dialect that we don't read.
Quantization read_quantization(const Config& config);

// Each is empty if the config isn't of its dialect.
std::optional<Quantization> read_modelopt(const Config& config);
std::optional<Quantization> read_compressed_tensors(const Config& config);
std::optional<Quantization> read_gpt_oss(const Config& config);
std::optional<Quantization> read_deepseek_v4(const Config& config);

// Each adds modules to the scanner if the tensor holds its dialect's FP4 codes.
void scan_modelopt(Scanner& scanner, const Tensor& tensor);
void scan_compressed_tensors(Scanner& scanner, const Tensor& tensor);
void scan_gpt_oss(Scanner& scanner, const Tensor& tensor);
void scan_deepseek_v4(Scanner& scanner, const Tensor& tensor);

// Of the config's quantization_config; empty if there is none.
std::string quant_method(const Config& config);

// For dialects that quantize routed experts and nothing else.
Quantization mxfp4_experts(const char* dialect, Precision precision);

}  // namespace anyfp4::core
