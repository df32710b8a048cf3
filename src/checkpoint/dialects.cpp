#include "checkpoint/dialects.h"

#include <algorithm>

#include "format/names.h"

namespace anyfp4::core {

std::string quant_method(const Config& config) {
  const Json& method = member(config.find({"quantization_config"}), "quant_method");
  if (method.is_null()) return {};
  return method.is_string() ? method.get<std::string>() : method.dump();
}

bool declares_quantization(const Config& config) {
  return !config.find({"quantization_config"}).is_null() ||
         std::filesystem::exists(config.path().parent_path() / "hf_quant_config.json");
}

Scheme checked_scheme(Format format, int64_t block, Precision precision) {
  require(block == 32 || (block == 16 && format == Format::kNvfp4),
          "{} weights with group_size {} are not supported", name_of(format), block);
  return {format, static_cast<int>(block), precision};
}

Quantization only_experts(const char* dialect, Scheme scheme) {
  return {dialect, [scheme](const std::string& module) {
            return parse_expert_name(module) ? std::optional(scheme) : std::nullopt;
          }};
}

Module* scan_linear(Scanner& scanner, const Tensor& tensor, const TensorNames& names) {
  const std::string name = parent_of(tensor.name);
  const auto own = [&](const char* part) { return fmt::format("{}.{}", name, part); };
  // INT4 has the same names, with codes in I32 or with float scales.
  if (tensor.dtype != "U8" || tensor.name != own(names.codes)) return nullptr;
  const Tensor* scales = scanner.peek(own(names.scales));
  if (scales == nullptr || !format_of_scales(*scales)) return nullptr;
  Module& module = scanner.add_matrix(name, tensor, scanner.need(tensor, scales->name));
  module.scales_divide = names.scales_divide;
  if (module.shape.format == Format::kNvfp4) {
    module.global_scale = scanner.need_floats(tensor, own(names.global_scale), {1});
  }
  for (const char* part : names.input_scale) {
    if (part == nullptr || module.input_scale.tensor != nullptr) break;
    module.input_scale = scanner.floats(own(part), {1});
  }
  return &module;
}

void scan_all_dialects(Scanner& scanner, const Tensor& tensor) {
  for (const auto scan : {scan_modelopt, scan_compressed_tensors, scan_gpt_oss, scan_deepseek_v4}) {
    scan(scanner, tensor);
  }
}

bool holds_fp4(const Tensors& tensors) {
  const Config silent = Config::of_text("{}");
  Scanner scanner(tensors, silent);
  try {
    return std::ranges::any_of(tensors.all(), [&](const auto& entry) {
      scan_all_dialects(scanner, entry.second);
      return !scanner.take_modules().empty();
    });
  } catch (const Error&) {
    return true;  // A recognizer refuses only what it has recognized.
  }
}

Report describe_declaration(const Config& config, const std::string& module) {
  const Quantization quantization = read_quantization(config);
  Report report = {{"dialect", quantization.dialect}, {"scheme", nullptr}};
  const std::optional<Scheme> scheme = quantization.scheme_of(module);
  if (!scheme) return report;
  const TensorNames& names = quantization.names;
  Report roles = {
      {names.codes, "codes"}, {names.scales, "scales"}, {"pre_quant_scale", "pre_quant_scale"}};
  if (scheme->format == Format::kNvfp4) roles[names.global_scale] = "global_scale";
  for (const char* name : names.input_scale) {
    if (name != nullptr)
      roles[name] = scheme->input_scale_is_for_fp8() ? "input_scale_fp8" : "input_scale";
  }
  report["scheme"] = {{"format", name_of(scheme->format)},
                      {"block", scheme->block},
                      {"precision", name_of(scheme->precision_with(true))},
                      {"precision_without_input_scale", name_of(scheme->precision_with(false))},
                      {"tensors", roles},
                      {"scales_divide", names.scales_divide},
                      {"static_input_scales", quantization.static_input_scales}};
  return report;
}

Quantization read_quantization(const Config& config) {
  if (!member(config.find({"quantization_config"}), "moe_sparsity_config").empty()) {
    refuse(config.path(),
           "moe_sparsity_config replaces some experts with constants, which is not supported");
  }
  // ModelOpt goes first: its export of DeepSeek-V4 keeps the original's quant_method.
  for (const auto read : {read_modelopt, read_compressed_tensors, read_gpt_oss, read_deepseek_v4,
                          read_minimax, read_quark, read_auto_round}) {
    if (auto found = blaming(config.path(), [&] { return read(config); })) return *found;
  }
  if (config.find({"quantization_config"}).is_null()) {
    return {"undeclared", [](const std::string&) { return std::optional<Scheme>(); }};
  }
  refuse(config.path(),
         "quant_method '{}' is not an FP4 dialect that anyfp4 reads (ModelOpt, compressed-tensors, "
         "Quark, AutoRound, gpt-oss, DeepSeek-V4 and MiniMax)",
         quant_method(config));
}

}  // namespace anyfp4::core
