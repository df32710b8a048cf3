// MiniMax-M3.1: NVFP4 experts in a checkpoint that calls itself MXFP8. Their tensors are those of
// compressed-tensors.

#include "checkpoint/dialects.h"

namespace anyfp4::core {

std::optional<Quantization> read_minimax(const Config& config) {
  const Json& section = config.find({"quantization_config"});
  const std::string algorithm = lower_text(section, "moe_quant_algo");
  if (quant_method(config) != "mxfp8" || algorithm.empty()) return {};
  const std::string format = lower_text(section, "moe_quant_format");
  require(algorithm == "nvfp4" && format == "nvfp4-pack-quantized",
          "the moe_quant_algo '{}' with the moe_quant_format '{}' is not supported", algorithm,
          format);
  const int64_t block = whole_number(section, "group_size", 16);
  Quantization quantization =
      only_experts("minimax", checked_scheme(Format::kNvfp4, block, Precision::kA4));
  quantization.names = kCompressedNames;
  // It was trained with a scale for each token, and stores 1 for every input.
  quantization.static_input_scales = false;
  return quantization;
}

}  // namespace anyfp4::core
