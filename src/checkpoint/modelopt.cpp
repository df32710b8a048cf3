// NVIDIA Model Optimizer. Every global scale multiplies.

#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <unordered_map>

#include "base/paths.h"
#include "checkpoint/dialects.h"

namespace anyfp4::core {
namespace {

std::string upper_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return text;
}

std::optional<Scheme> scheme_of_algorithm(const Json& name) {
  static const std::map<std::string, Scheme> schemes = {
      {"NVFP4", {Format::kNvfp4, 16, Precision::kA4}},
      {"NVFP4_AWQ", {Format::kNvfp4, 16, Precision::kA4}},
      {"W4A16_NVFP4", {Format::kNvfp4, 16, Precision::kA16}},
      {"W4A8_NVFP4_FP8", {Format::kNvfp4, 32, Precision::kA8}},
      {"W4A8_MXFP4_FP8", {Format::kMxfp4, 32, Precision::kA8}},
      // W4A4 and weight-only exports both carry this label, so it can't allow less than 16 bits.
      {"MXFP4", {Format::kMxfp4, 32, Precision::kA16}}};
  require(name.is_string(), "quant_algo must be text, not {}", name.dump());
  const std::string algorithm = upper_case(name);
  if (const auto found = schemes.find(algorithm); found != schemes.end()) return found->second;
  require(algorithm.find("FP4") == std::string::npos,
          "the quant_algo {} is not supported; as plain FP4 it could give wrong results",
          name.dump());
  return {};
}

// Its keys name a module, or a container of modules.
using Schemes = std::unordered_map<std::string, std::optional<Scheme>>;

// QC's config_groups only imitate compressed-tensors, and are wrong for several algorithms.
Quantization read_section(const Json& section) {
  Schemes schemes;
  std::optional<Scheme> otherwise;
  const Json& algorithm = section["quant_algo"];
  if (algorithm.is_string() && upper_case(algorithm) == "MIXED_PRECISION") {
    const Json& layers = member(section, "quantized_layers");
    require(layers.is_object(), "MIXED_PRECISION needs quantized_layers");
    for (const auto& [module, entry] : layers.items()) {
      schemes[module] = scheme_of_algorithm(member(entry, "quant_algo"));
    }
  } else {
    otherwise = scheme_of_algorithm(algorithm);
  }

  std::vector<std::string> globs;
  for (const char* key : {"exclude_modules", "ignore"}) {
    for (const std::string pattern : member(section, key)) {
      if (pattern.find_first_of("*?[") == std::string::npos) {
        schemes.try_emplace(pattern);
      } else {
        globs.push_back(pattern);
      }
    }
  }
  return {"modelopt", [=](const std::string& module) -> std::optional<Scheme> {
            for (std::string name = module; !name.empty(); name = parent_of(name)) {
              if (const auto found = schemes.find(name); found != schemes.end()) {
                return found->second;
              }
            }
            const bool excluded = std::any_of(globs.begin(), globs.end(), [&](const auto& glob) {
              return fnmatch(glob.c_str(), module.c_str(), 0) == 0;
            });
            return excluded ? std::nullopt : otherwise;
          }};
}

void scan_linear(Scanner& scanner, const Tensor& codes) {
  const std::string name = parent_of(codes.name);
  // INT4 has the same names, with float scales.
  const Tensor* scales = scanner.peek(name + ".weight_scale");
  if (scales == nullptr || !format_of_scales(*scales)) return;
  Module& module = scanner.add_matrix(name, codes, scanner.need(codes, scales->name));
  if (module.shape.format == Format::kNvfp4) {
    module.global_scale = scanner.need_floats(codes, name + ".weight_scale_2", {1});
  }
  module.input_scale = scanner.floats(name + ".input_scale", {1});
  module.pre_quant_scale = scanner.floats(name + ".pre_quant_scale", {module.shape.columns});
  for (const char* cache : {".k_scale", ".v_scale", ".k_bias", ".v_bias"}) {
    scanner.ignore(name + cache);
  }
}

// Codes [E, K/2, N] and scales [E, K/block, N].
void scan_stack(Scanner& scanner, const Tensor& codes, bool down) {
  const Tensor& scales = scanner.need(codes, codes.name + "_weight_scale");
  if (codes.shape.size() != 3 || scales.shape.size() != 3 || codes.shape[0] != scales.shape[0]) {
    refuse(scales, "{} doesn't match the codes, which are {}", scales.description(),
           codes.description());
  }
  if (codes.shape[2] != scales.shape[2]) {
    refuse(codes,
           "its scale blocks run along N (the outputs) instead of K (the inputs), which no FP4 "
           "kernel can use; export the model again as NVFP4, or use its original MXFP4 release");
  }
  const std::string& type = scanner.model_type();
  if (type != "llama4" && type != "gpt_oss") {
    refuse(codes, "the order of stacked gate and up rows is not known for model_type '{}'", type);
  }
  const int64_t experts = codes.shape[0];
  const int64_t rows = codes.shape[2];
  Module first{.origin = &codes,
               .shape = checked_shape(scales, rows, codes.shape[1], scales.shape[1]),
               .codes = {codes.data, 1, rows},
               .scales = {scales.data, 1, rows},
               .input_scale = scanner.floats(codes.name + "_input_scale", {1, experts}),
               .bias = scanner.floats(codes.name + "_bias", {experts * rows})};
  if (first.shape.format == Format::kNvfp4) {
    first.global_scale = scanner.need_floats(codes, codes.name + "_weight_scale_2", {1, experts});
  }
  const Stacking gated = type == "llama4" ? Stacking::kGateThenUp : Stacking::kAlternating;
  scanner.add_stack(parent_of(codes.name),
                    {first, experts, codes.shape[1] * rows, scales.shape[1] * rows},
                    down ? Stacking::kDown : gated);
}

}  // namespace

std::optional<Quantization> read_modelopt(const Config& config) {
  // Older exports have only the side file, and some list quantized_layers only there.
  const auto side_path = path_in(config.path().parent_path(), "hf_quant_config.json");
  if (std::filesystem::exists(side_path)) {
    const Json side = read_json(side_path);
    const Json& section = member(side, "quantization");
    if (!member(section, "quant_algo").is_null()) {
      return blaming(side_path, [&] { return read_section(section); });
    }
  }
  const Json& section = config.find({"quantization_config"});
  if (member(section, "quant_algo").is_null()) return {};
  return read_section(section);
}

void scan_modelopt(Scanner& scanner, const Tensor& tensor) {
  if (tensor.dtype != "U8") return;
  if (tensor.name.ends_with(".weight")) scan_linear(scanner, tensor);
  if (tensor.name.ends_with(".experts.gate_up_proj")) scan_stack(scanner, tensor, false);
  if (tensor.name.ends_with(".experts.down_proj")) scan_stack(scanner, tensor, true);
}

}  // namespace anyfp4::core
