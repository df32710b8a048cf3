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
  bool smoothed = false;  // AWQ: a layer whose pre_quant_scale can't be folded away has one

  // NVFP4 activations need a static scale, so a layer without one is weight-only.
  Precision precision_with(bool input_scale) const {
    const bool needed = format == Format::kNvfp4 && precision == Precision::kA4;
    return needed && !input_scale ? Precision::kA16 : precision;
  }
  bool input_scale_is_for_fp8() const { return precision == Precision::kA8; }
};

// What follows a linear layer's name in those of its tensors.
struct TensorNames {
  const char* codes;
  const char* global_scale;
  std::array<const char*, 2> input_scale;  // either
  bool scales_divide;
  const char* scales = "weight_scale";
};
// Quark gives NVFP4's input scale the second name.
constexpr TensorNames kModelOptNames{
    "weight", "weight_scale_2", {"input_scale", "input_scale_2"}, false};
constexpr TensorNames kCompressedNames{
    "weight_packed", "weight_global_scale", {"input_global_scale"}, true};

struct Quantization {
  std::string dialect;
  // What the config declares for a module; empty if not FP4.
  std::function<std::optional<Scheme>(const std::string& module)> scheme_of;
  TensorNames names = kModelOptNames;
  // The bits of a weight in a module that isn't FP4, where the config tells.
  std::function<int64_t(const std::string& module)> other_bits = [](const auto&) { return 16; };
  bool static_input_scales = true;  // or else the stored ones are placeholders
};

// What the config declares for a module, for an engine that loads its tensors itself.
Report describe_declaration(const Config& config, const std::string& module);

// Of any kind, in config.json or in Model Optimizer's file beside it.
bool declares_quantization(const Config& config);

// Refuses a dialect that we don't read.
Quantization read_quantization(const Config& config);

// Each is empty if the config isn't of its dialect.
std::optional<Quantization> read_modelopt(const Config& config);
std::optional<Quantization> read_compressed_tensors(const Config& config);
std::optional<Quantization> read_gpt_oss(const Config& config);
std::optional<Quantization> read_deepseek_v4(const Config& config);
std::optional<Quantization> read_minimax(const Config& config);  // with compressed-tensors' tensors
std::optional<Quantization> read_quark(const Config& config);    // with ModelOpt's
std::optional<Quantization> read_auto_round(const Config& config);  // with compressed-tensors'

// A linear layer with its scales, if the tensor is the codes of one.
Module* scan_linear(Scanner& scanner, const Tensor& tensor, const TensorNames& names);

// Each adds modules to the scanner if the tensor holds its dialect's FP4 codes.
void scan_modelopt(Scanner& scanner, const Tensor& tensor);
void scan_compressed_tensors(Scanner& scanner, const Tensor& tensor);
void scan_gpt_oss(Scanner& scanner, const Tensor& tensor);
void scan_deepseek_v4(Scanner& scanner, const Tensor& tensor);
void scan_all_dialects(Scanner& scanner, const Tensor& tensor);

// These model types keep 16-bit experts as [E, K, N], and most others as [E, N, K].
inline bool stores_transposed(const std::string& type) {
  return type == "llama4" || type == "gpt_oss";
}

// Whether a folder is ours to read, or to refuse: its tensors are FP4, whole or not.
bool holds_fp4(const Tensors& tensors);

// Of the config's quantization_config; empty if there is none.
std::string quant_method(const Config& config);

// For activations in floating point of so many bits.
constexpr Precision precision_of_bits(int64_t bits) {
  return bits <= 4 ? Precision::kA4 : bits <= 8 ? Precision::kA8 : Precision::kA16;
}

// Refuses a block that the format doesn't have.
Scheme checked_scheme(Format format, int64_t block, Precision precision);

// For dialects that quantize routed experts and nothing else.
Quantization only_experts(const char* dialect, Scheme scheme);

}  // namespace anyfp4::core
