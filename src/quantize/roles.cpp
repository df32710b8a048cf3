#include "quantize/roles.h"

#include <regex>

#include "checkpoint/dialects.h"

namespace anyfp4::core {
namespace {

bool has(const std::string& name, const std::regex& pattern) {
  return std::regex_search(name, pattern);
}

}  // namespace

const char* reason_in_name(const std::string& module, int64_t layers) {
  static const std::regex head(R"((^|[._])(head|unembed)$)");
  static const std::regex router(R"((^|\.)(router|gate|shared_expert_gate|gate\.wg)(\.|$))");
  static const std::regex decay(R"(\.(in_proj_(a|b|ba)|[fi]gate_preact)$)");
  static const std::regex linear(R"(\.(\w*_proj(_\w+)?|w[123]|fc[12])$)");
  static const std::regex indexer(R"(\.indexer\.)");
  // These say less, and so count only within a numbered block.
  static const std::regex linear_in_block(
      R"(\.\d+\.(.*\.)?(c_attn|q_attn|c_fc|qkv|[qkvo]|[wW]([qkvoir]|qkv|kv|gate)(_\w+)?|w_(\d|out))"
      R"(|query(_key_value)?|key|value|receptance|dense\w*|intermediate|output(_gate)?|fc_(in|out))"
      R"(|(\w+_)?lin(ear)?(_?\w+)?|layer_[12]|proj(ect)?(_\w+)?|to_([qkv]|kv|out)|attention_out)"
      R"(|ogate_preact|ffn\.\d)$)");
  if (is_beside_language_model(module, layers)) return "not part of the language model itself";
  if (is_embedding(module) || has(module, head)) return "embedding or output head";
  if (has(module, router)) return "router";
  if (has(module, decay)) return "gates of linear attention";
  if (has(module, linear)) return nullptr;
  if (has(module, indexer)) return "indexer of sparse attention";
  return has("." + module, linear_in_block) ? nullptr : "not known to be a linear layer";
}

std::string scale_group_of(const std::string& module) {
  static const std::regex attention(R"(\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa|in_proj_\w+)$)");
  static const std::regex gated(R"(\.(gate_proj|up_proj|w1|w3)$)");
  if (has(module, attention)) return parent_of(module) + " attention";
  return has(module, gated) ? parent_of(module) + " gated" : module;
}

// c_attn makes keys and values at least, so its longer axis is the outputs.
bool has_conv1d_layers(const Tensors& tensors) {
  return std::ranges::any_of(tensors.all(), [](const auto& entry) {
    const std::vector<int64_t>& shape = entry.second.shape;
    return entry.first.ends_with(".c_attn.weight") && shape.size() == 2 && shape[0] < shape[1];
  });
}

bool is_named_as_conv1d(const std::string& module) {
  static const std::regex names(R"(\.(c_attn|q_attn|c_fc|c_proj)$)");
  return has(module, names);
}

std::optional<StackName> parse_stack_name(const Tensor& tensor) {
  static const std::regex usual(R"((.*\.experts)\.((gate_up|gate|up|down)_proj))");
  static const std::regex step(R"((.*\.moe)\.((gate|up|down)_proj)\.weight)");
  static const std::regex granite(R"((.*\.block_sparse_moe)\.(in|out)put_linear\.weight)");
  if (tensor.shape.size() != 3) return {};
  std::smatch match;
  if (std::regex_match(tensor.name, match, usual)) return StackName{match[1], match[2]};
  if (std::regex_match(tensor.name, match, step)) {
    return StackName{match.str(1) + ".experts", match[2]};
  }
  if (!std::regex_match(tensor.name, match, granite)) return {};
  return StackName{match.str(1) + ".experts", match[2] == "in" ? "gate_up_proj" : "down_proj"};
}

bool is_transposed(const StackName& stack, const Tensors& tensors, const Config& config) {
  if (stores_transposed(config.model_type())) return true;
  // Qwen3-VL-MoE comes both ways. Gate and up together are twice as wide as down's input, so
  // [E, H, 2 I] with [E, I, H] can't be mistaken for [E, 2 I, H] with [E, H, I].
  const Tensor* first = tensors.find(stack.container + ".gate_up_proj");
  const Tensor* down = tensors.find(stack.container + ".down_proj");
  return first != nullptr && down != nullptr && first->shape.size() == 3 &&
         down->shape.size() == 3 && first->shape[1] == down->shape[2];
}

}  // namespace anyfp4::core
