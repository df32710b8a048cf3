// AMD Quark. Its tensors are Model Optimizer's, but for the name of NVFP4's input scale.

#include <fnmatch.h>

#include "checkpoint/dialects.h"

namespace anyfp4::core {
namespace {

// A second stage says how the first one's scales are quantized.
const Json& first_stage(const Json& entry, const char* key) {
  const Json& tensor = member(entry, key);
  return tensor.is_array() && !tensor.empty() ? tensor[0] : tensor;
}

std::optional<Scheme> scheme_of_entry(const Json& entry) {
  const Json& stages = member(entry, "weight");
  const Json& weight = first_stage(entry, "weight");
  const std::string dtype = lower_text(weight, "dtype");
  require(dtype != "mx", "weights of dtype 'mx' are packed in a way that is not supported");
  if (dtype != "fp4") return {};
  const bool nvfp4 =
      stages.is_array() && stages.size() == 2 && lower_text(stages[1], "dtype") == "fp8_e4m3";
  require(nvfp4 || lower_text(weight, "scale_format") == "e8m0",
          "FP4 weights whose scales are neither E4M3 nor E8M0 are not supported");
  const std::string input = lower_text(first_stage(entry, "input_tensors"), "dtype");
  const bool few_bits = input.starts_with("fp6") || input.starts_with("fp8");
  return checked_scheme(nvfp4 ? Format::kNvfp4 : Format::kMxfp4,
                        whole_number(weight, "group_size", 0),
                        precision_of_bits(input == "fp4" ? 4
                                          : few_bits     ? 8
                                                         : 16));
}

}  // namespace

std::optional<Quantization> read_quark(const Config& config) {
  if (quant_method(config) != "quark") return {};
  const Json& section = config.find({"quantization_config"});
  // Its other algorithms and rotations are folded into the weights.
  for (const Json& algorithm : member(section, "algo_config")) {
    for (const char* key : {"r3", "r4", "online_r1_rotation"}) {
      require(member(algorithm, key) != true,
              "algo_config's {} asks for rotations at run time, which are not supported", key);
    }
  }

  // The first glob that matches decides.
  std::vector<std::pair<std::string, std::optional<Scheme>>> rules;
  for (const std::string name : member(section, "exclude")) rules.emplace_back(name, std::nullopt);
  for (const auto& [glob, entry] : member(section, "layer_quant_config").items()) {
    rules.emplace_back(glob, scheme_of_entry(entry));
  }
  const Json& linear = member(member(section, "layer_type_quant_config"), "Linear");
  rules.emplace_back(
      "*", scheme_of_entry(linear.is_null() ? member(section, "global_quant_config") : linear));
  return Quantization{"quark", [rules](const std::string& module) -> std::optional<Scheme> {
                        for (const auto& [glob, scheme] : rules) {
                          if (fnmatch(glob.c_str(), module.c_str(), 0) == 0) return scheme;
                        }
                        return {};
                      }};
}

}  // namespace anyfp4::core
