// DeepSeek-V4: MXFP4 experts in a checkpoint that calls itself FP8. Codes are raw bytes typed as
// I8. Its FP8 layers have the same names, with F8_E4M3 weights.

#include "checkpoint/dialects.h"

namespace anyfp4::core {

std::optional<Quantization> read_deepseek_v4(const Config& config) {
  if (quant_method(config) != "fp8" || config.text({"expert_dtype"}) != "fp4") return {};
  // The config declares FP8 activations, for the experts as for the rest.
  return only_experts("deepseek-v4", {Format::kMxfp4, 32, Precision::kA8});
}

void scan_deepseek_v4(Scanner& scanner, const Tensor& tensor) {
  if (!tensor.name.ends_with(".weight") || (tensor.dtype != "I8" && tensor.dtype != "U8")) return;
  const std::string name = parent_of(tensor.name);
  const Tensor* scales = scanner.peek(name + ".scale");
  if (scales == nullptr || format_of_scales(*scales) != Format::kMxfp4) return;
  scanner.add_matrix(name, tensor, scanner.need(tensor, scales->name));
}

}  // namespace anyfp4::core
