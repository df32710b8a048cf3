// gpt-oss, in transformers' layout and in OpenAI's original one. Experts are stacked, as codes
// [E, N, K/32, 16] and scales [E, N, K/32], and gate and up rows alternate.

#include <array>

#include "checkpoint/dialects.h"

namespace anyfp4::core {
namespace {

// The endings of one projection's tensors, after the name of the MLP.
struct Names {
  std::string_view codes;
  const char* scales;
  const char* bias;
  Stacking stacking;
};

constexpr std::array<Names, 4> kNames = {{
    {".experts.gate_up_proj_blocks", ".experts.gate_up_proj_scales", ".experts.gate_up_proj_bias",
     Stacking::kAlternating},
    {".experts.down_proj_blocks", ".experts.down_proj_scales", ".experts.down_proj_bias",
     Stacking::kDown},
    {".mlp1_weight.blocks", ".mlp1_weight.scales", ".mlp1_bias", Stacking::kAlternating},
    {".mlp2_weight.blocks", ".mlp2_weight.scales", ".mlp2_bias", Stacking::kDown},
}};

}  // namespace

std::optional<Quantization> read_gpt_oss(const Config& config) {
  const bool original = config.model_type() == "gpt_oss" && config.text({"model_type"}).empty();
  if (quant_method(config) != "mxfp4" && !original) return {};
  return only_experts("gpt-oss", {Format::kMxfp4, 32, Precision::kA16});
}

void scan_gpt_oss(Scanner& scanner, const Tensor& tensor) {
  for (const Names& names : kNames) {
    if (!tensor.name.ends_with(names.codes)) continue;
    const std::string mlp = tensor.name.substr(0, tensor.name.size() - names.codes.size());
    const Tensor& scales = scanner.need(tensor, mlp + names.scales);
    std::vector<int64_t> expected = scales.shape;
    expected.push_back(16);
    if (tensor.dtype != "U8" || expected.size() != 4 || tensor.shape != expected ||
        format_of_scales(scales) != Format::kMxfp4) {
      refuse(tensor, "expected U8 [E, N, K/32, 16] with scales U8 [E, N, K/32], not {} with {}",
             tensor.description(), scales.description());
    }
    const int64_t experts = scales.shape[0];
    const int64_t rows = scales.shape[1];
    const int64_t blocks = scales.shape[2];
    const Module first{.origin = &tensor,
                       .scales_origin = &scales,
                       .shape = checked_shape(scales, rows, 16 * blocks, blocks),
                       .codes = {tensor.data, 16 * blocks},
                       .scales = {scales.data, blocks},
                       .bias = scanner.floats(mlp + names.bias, {experts * rows})};
    scanner.own(parent_of(tensor.name));
    scanner.add_stack(mlp + ".experts", {first, experts, rows * 16 * blocks, rows * blocks},
                      names.stacking);
  }
}

}  // namespace anyfp4::core
