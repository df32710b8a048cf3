#include "checkpoint/integrity.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "format/names.h"

namespace anyfp4::core {
namespace {

using Modules = std::map<std::string, Module>;

std::string_view last_part(std::string_view name) { return name.substr(name.rfind('.') + 1); }

void check_declaration(const Module& module, const Scheme& scheme) {
  const WeightShape& shape = module.shape;
  if (shape.format == scheme.format && shape.block == scheme.block) return;
  // An export of DeepSeek-V4 copies the layers that it doesn't touch, in the original's dialect.
  if (module.origin->dtype == "I8") return;
  refuse(*module.origin,
         "it is declared as {} in blocks of {}, but its scales are those of {} in blocks of {}: {} "
         "to a row of {} weights",
         name_of(scheme.format), scheme.block, name_of(shape.format), shape.block,
         shape.columns / shape.block, shape.columns);
}

// Which of the language model's layers have a bias, where the config tells. The same key covers
// different projections in different models, so this speaks only for those that it lists.
class Biases {
 public:
  Biases(const Config& config, const Tensors& tensors) {
    static const std::set<std::string> all_four = {
        "gemma",      "gemma2",     "gemma3",  "gemma4",      "gpt_oss",  "granite",
        "granitemoe", "llama",      "llama4",  "olmo2",       "olmoe",    "qwen3",
        "qwen3_moe",  "qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"};
    const std::string type = config.model_type();
    const bool qwen2 = type.starts_with("qwen2");
    const bool usual = all_four.contains(type);
    if (qwen2 ? config.find({"qkv_bias"}) != false
              : (usual || type.starts_with("glm4")) && config.flag({"attention_bias"})) {
      add("self_attn", {"q_proj", "k_proj", "v_proj"}, qwen2 ? "model_type" : "attention_bias");
      if (usual) add("self_attn", {"o_proj"}, "attention_bias");
    }
    if ((type == "llama" || type == "granite") && config.flag({"mlp_bias"})) {
      add("mlp", {"gate_proj", "up_proj", "down_proj"}, "mlp_bias");
    }
    // Its config has no key for them, and all its linear layers have one.
    const auto is_bias = [](const auto& entry) { return entry.first.ends_with("bias"); };
    experts_ = type == "gpt_oss" && std::ranges::any_of(tensors.all(), is_bias);
  }

  // The key that asks for one, or null.
  const char* reason(const std::string& module) const {
    if (experts_ && parse_expert_name(module)) return "model_type";
    for (const char* tower : {"vis", "audio", "encoder"}) {
      if (reasons_.empty() || module.find(tower) != std::string::npos) return nullptr;
    }
    const auto found =
        reasons_.find(fmt::format("{}.{}", last_part(parent_of(module)), last_part(module)));
    return found != reasons_.end() ? found->second : nullptr;
  }

 private:
  void add(const char* parent, std::initializer_list<const char*> names, const char* key) {
    for (const char* name : names) reasons_[fmt::format("{}.{}", parent, name)] = key;
  }

  std::map<std::string, const char*> reasons_;
  bool experts_ = false;
};

// The same projection of another layer, or of another expert, has the same parts.
void check_siblings(const Modules& modules, Floats Module::*part, const char* what) {
  std::unordered_map<std::string, const std::string*> having;
  for (const auto& [name, module] : modules) {
    if ((module.*part).tensor != nullptr) having.try_emplace(without_numbers(name), &name);
  }
  if (having.empty()) return;
  for (const auto& [name, module] : modules) {
    if ((module.*part).tensor != nullptr) continue;
    const auto sibling = having.find(without_numbers(name));
    // The steps of a sequence differ only in their numbers too.
    if (sibling == having.end() || (sibling->first.ends_with('*') && !parse_expert_name(name))) {
      continue;
    }
    refuse(*module.origin, "{}.{} is missing, though {} has one", name, what, *sibling->second);
  }
}

// AWQ's exporter folds a scale into the layer before wherever it can. Between grouped values and
// the attention's output it can't.
void check_smoothing(const std::string& name, const Module& module, const Config& config) {
  if (module.pre_quant_scale.tensor != nullptr || !name.ends_with(".self_attn.o_proj")) return;
  const int64_t heads = config.size_or({"num_attention_heads"}, 0);
  if (config.size_or({"num_key_value_heads"}, heads) == heads) return;
  refuse(*module.origin, "{}.pre_quant_scale is missing, which an AWQ export has for this layer",
         name);
}

}  // namespace

void check_modules(const Modules& modules, const Tensors& tensors, const Config& config,
                   const Quantization& quantization) {
  const Biases biases(config, tensors);
  for (const auto& [name, module] : modules) {
    // Matching patterns is slow, and experts are held to their layer's first anyway.
    const auto expert = parse_expert_name(name);
    if (const auto scheme =
            expert && expert->expert > 0 ? std::nullopt : quantization.scheme_of(name)) {
      check_declaration(module, *scheme);
      if (scheme->smoothed) check_smoothing(name, module, config);
    }
    if (const char* key = module.bias.tensor == nullptr ? biases.reason(name) : nullptr) {
      refuse(*module.origin, "the bias of {} is missing, though config.json's {} gives it one",
             name, key);
    }
  }
  check_siblings(modules, &Module::bias, "bias");
  check_siblings(modules, &Module::pre_quant_scale, "pre_quant_scale");
}

void check_orphan(const Tensor& tensor, const Tensors& tensors) {
  const std::string& name = tensor.name;
  const auto require_one_of = [&](const std::string& stem,
                                  std::initializer_list<const char*> ends) {
    for (const char* end : ends) {
      if (tensors.find(stem + end) != nullptr) return;
    }
    refuse(tensor, "this is a scale, but its weights ({}{}) are missing", stem, *ends.begin());
  };
  const bool block_scales = tensor.shape.size() >= 2 && format_of_scales(tensor).has_value();
  for (const std::string_view end :
       {"weight_scale", "weight_scale_2", "weight_global_scale", "scale"}) {
    if (!name.ends_with(end) || name.size() <= end.size()) continue;
    const std::string stem = name.substr(0, name.size() - end.size() - 1);
    const char joint = name[stem.size()];
    if (joint == '.' && (end != "scale" || block_scales)) {
      require_one_of(stem, {".weight", ".weight_packed"});
    } else if (joint == '_' && end != "scale") {
      require_one_of(stem, {"", ".weight", "_weight"});
    }
  }
  if (block_scales && name.ends_with("scales")) {
    require_one_of(name.substr(0, name.size() - 6), {"blocks", "qweight", "weight"});
  }
}

}  // namespace anyfp4::core
