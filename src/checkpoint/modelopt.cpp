// NVIDIA Model Optimizer. Every global scale multiplies.

#include <fnmatch.h>

#include <algorithm>
#include <unordered_map>

#include "base/paths.h"
#include "checkpoint/dialects.h"

namespace anyfp4::core {
namespace {

// `section` has a quant_algo, and may have a group_size.
std::optional<Scheme> scheme_of_algorithm(const Json& section) {
  static const std::map<std::string, Scheme> schemes = {
      {"nvfp4", {Format::kNvfp4, 16, Precision::kA4}},
      {"nvfp4_awq", {Format::kNvfp4, 16, Precision::kA4, true}},
      {"w4a16_nvfp4", {Format::kNvfp4, 16, Precision::kA16}},
      {"w4a8_nvfp4_fp8", {Format::kNvfp4, 32, Precision::kA8}},
      {"w4a8_mxfp4_fp8", {Format::kMxfp4, 32, Precision::kA8}},
      // W4A4 and weight-only exports both carry this label, so it can't allow less than 16 bits.
      {"mxfp4", {Format::kMxfp4, 32, Precision::kA16}}};
  const Json& name = member(section, "quant_algo");
  require(name.is_string(), "quant_algo must be text, not {}", name.dump());
  const std::string algorithm = lower_text(section, "quant_algo");
  const auto found = schemes.find(algorithm);
  if (found == schemes.end()) {
    require(algorithm.find("fp4") == std::string::npos,
            "the quant_algo {} is not supported; as plain FP4 it could give wrong results",
            name.dump());
    return {};
  }
  require(member(section, "has_zero_point") != true, "FP4 with has_zero_point is not supported");
  const Json& encoding = member(section, "weight_scale_encoding");
  require(encoding.is_null(), "block scales in the weight_scale_encoding {} are not supported",
          encoding.dump());
  Scheme scheme = found->second;
  const int64_t block = whole_number(section, "group_size", scheme.block);
  scheme.block = checked_scheme(scheme.format, block, scheme.precision).block;
  return scheme;
}

// Its keys name a module, or a container of modules.
using Schemes = std::unordered_map<std::string, std::optional<Scheme>>;

// config.json's config_groups only imitate compressed-tensors, and are wrong for several
// algorithms.
Quantization read_section(const Json& section) {
  Schemes schemes;
  std::optional<Scheme> otherwise;
  std::unordered_set<std::string> fp8;
  if (lower_text(section, "quant_algo") == "mixed_precision") {
    const Json& layers = member(section, "quantized_layers");
    require(layers.is_object(), "MIXED_PRECISION needs quantized_layers");
    for (const auto& [module, entry] : layers.items()) {
      schemes[module] = scheme_of_algorithm(entry);
      if (lower_text(entry, "quant_algo").find("fp8") != std::string::npos) fp8.insert(module);
    }
  } else {
    otherwise = scheme_of_algorithm(section);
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
  const auto scheme_of = [=](const std::string& module) -> std::optional<Scheme> {
    for (std::string name = module; !name.empty(); name = parent_of(name)) {
      if (const auto found = schemes.find(name); found != schemes.end()) return found->second;
    }
    const bool excluded = std::any_of(globs.begin(), globs.end(), [&](const auto& glob) {
      return fnmatch(glob.c_str(), module.c_str(), 0) == 0;
    });
    return excluded ? std::nullopt : otherwise;
  };
  const auto other_bits = [fp8](const std::string& module) {
    for (std::string name = module; !name.empty(); name = parent_of(name)) {
      if (fp8.contains(name)) return 8;
    }
    return 16;
  };
  return {"modelopt", scheme_of, kModelOptNames, other_bits};
}

// Whether a stack that is packed along its last axis is [E, K, N / 2].
bool is_packed_along_outputs(const Tensor& codes, bool down, const Config& config) {
  if (stores_transposed(config.model_type())) return true;
  const int64_t hidden = config.size_or({"moe_latent_size", "hidden_size"}, 0);
  const bool middle = codes.shape[1] == hidden;
  const bool last = 2 * codes.shape[2] == hidden;
  return middle != last && down == last;
}

// Codes [E, N, K/2] with scales [E, N, K/block], or both transposed.
void scan_stack(Scanner& scanner, const Tensor& codes, Stacking stacking) {
  const Tensor& scales = scanner.need(codes, codes.name + "_weight_scale");
  if (codes.shape.size() != 3 || scales.shape.size() != 3 || codes.shape[0] != scales.shape[0] ||
      (codes.shape[1] != scales.shape[1] && codes.shape[2] != scales.shape[2])) {
    refuse(scales, "{} doesn't match the codes, which are {}", scales.description(),
           codes.description());
  }
  const std::string type = scanner.config().model_type();
  const bool transposed = codes.shape[2] == scales.shape[2];
  if (!transposed &&
      is_packed_along_outputs(codes, stacking == Stacking::kDown, scanner.config())) {
    refuse(codes,
           "its scale blocks run along N (the outputs) instead of K (the inputs), which no FP4 "
           "kernel can use; export the model again as NVFP4, or use its original MXFP4 release");
  }
  if (transposed && !stores_transposed(type)) {
    refuse(codes, "the order of stacked gate and up rows is not known for model_type '{}'", type);
  }
  const int64_t experts = codes.shape[0];
  const int64_t rows = codes.shape[transposed ? 2 : 1];
  const int64_t code_bytes = codes.shape[transposed ? 1 : 2];
  const int64_t scale_bytes = scales.shape[transposed ? 1 : 2];
  const auto view = [&](const Tensor& tensor, int64_t row_bytes) {
    return transposed ? ByteMatrix{tensor.data, 1, rows} : ByteMatrix{tensor.data, row_bytes};
  };
  const bool gated = stacking == Stacking::kGateThenUp;
  Module first{.origin = &codes,
               .scales_origin = &scales,
               .shape = checked_shape(scales, rows, code_bytes, scale_bytes),
               .codes = view(codes, code_bytes),
               .scales = view(scales, scale_bytes),
               .input_scale = scanner.floats(codes.name + "_input_scale",
                                             {1, experts, gated ? 2 * experts : 1}),
               .bias = scanner.floats(codes.name + "_bias", {experts * rows})};
  if (first.shape.format == Format::kNvfp4) {
    first.global_scale = scanner.need_floats(codes, codes.name + "_weight_scale_2",
                                             {1, experts, gated ? 2 * experts : 1});
    const Tensor& given = *first.global_scale.tensor;
    if (given.elements > experts && given.shape != std::vector<int64_t>{experts, 2}) {
      refuse(given, "expected [{}, 2], for gate and up, but it is {}", experts,
             given.description());
    }
  }
  scanner.add_stack(parent_of(codes.name), {first, experts, code_bytes * rows, scale_bytes * rows},
                    gated && type == "gpt_oss" ? Stacking::kAlternating : stacking);
}

}  // namespace

std::optional<Quantization> read_modelopt(const Config& config) {
  // Older exports have only the side file, and some list quantized_layers only there.
  const auto side_path = path_in(config.path().parent_path(), "hf_quant_config.json");
  if (config.is_file() && std::filesystem::exists(side_path)) {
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
  if (Module* module = scan_linear(scanner, tensor, kModelOptNames)) {
    const std::string name = parent_of(tensor.name);
    module->pre_quant_scale = scanner.floats(name + ".pre_quant_scale", {module->shape.columns});
    // These belong to the attention's cache.
    for (const char* cache : {".k_scale", ".v_scale", ".k_bias", ".v_bias", ".output_scale"}) {
      scanner.allow(name + cache);
    }
  }
  for (const auto& [ending, stacking] : {std::pair{".experts.gate_up_proj", Stacking::kGateThenUp},
                                         {".experts.up_proj", Stacking::kUp},
                                         {".experts.down_proj", Stacking::kDown}}) {
    if (tensor.name.ends_with(ending)) scan_stack(scanner, tensor, stacking);
  }
}

}  // namespace anyfp4::core
