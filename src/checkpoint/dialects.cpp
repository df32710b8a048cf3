#include "checkpoint/dialects.h"

namespace anyfp4::core {

std::string quant_method(const Config& config) {
  const Json& method = member(config.find({"quantization_config"}), "quant_method");
  if (method.is_null()) return {};
  return method.is_string() ? method.get<std::string>() : method.dump();
}

Quantization mxfp4_experts(const char* dialect, Precision precision) {
  return {dialect, [precision](const std::string& module) -> std::optional<Scheme> {
            if (!parse_expert_name(module)) return {};
            return Scheme{Format::kMxfp4, 32, precision};
          }};
}

Quantization read_quantization(const Config& config) {
  // ModelOpt goes first: its export of DeepSeek-V4 keeps the original's quant_method.
  for (const auto read : {read_modelopt, read_compressed_tensors, read_gpt_oss, read_deepseek_v4}) {
    if (auto found = blaming(config.path(), [&] { return read(config); })) return *found;
  }
  if (config.find({"quantization_config"}).is_null()) {
    return {"undeclared", [](const std::string&) { return std::optional<Scheme>(); }};
  }
  refuse(config.path(),
         "quant_method '{}' is not an FP4 dialect that anyfp4 reads (ModelOpt, compressed-tensors, "
         "gpt-oss and DeepSeek-V4)",
         quant_method(config));
}

}  // namespace anyfp4::core
