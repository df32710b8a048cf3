#include "checkpoint/activations.h"

#include <algorithm>
#include <map>
#include <regex>
#include <set>

namespace anyfp4::core {
namespace {

// The same key means different formulas in different models, and hidden_act seldom tells.
struct Formula {
  ActivationKind kind;
  const char* limit_key;
  bool by_layer = false;  // a list, and no limit without it
};

std::optional<Formula> formula_of(const std::string& type, const std::string& name) {
  constexpr Formula kGptOss{ActivationKind::kGptOss, "swiglu_limit"};
  constexpr Formula kClamped{ActivationKind::kSwigluClamped, "swiglu_limit"};
  constexpr Formula kStep{ActivationKind::kSwigluStep, "swiglu_limits", true};
  static const std::map<std::string, Formula> formulas = {
      {"gpt_oss", kGptOss},
      {"minimax_m3", kGptOss},
      {"minimax_m3_vl", kGptOss},
      {"openai_privacy_filter", kGptOss},
      {"deepseek_v4", kClamped},
      {"deepseek_v41", kClamped},
      {"glm5_next", kClamped},
      {"hy_v4", kClamped},
      {"hy_v4_flash", kClamped},
      {"hy_v4_flash_vl", kClamped},
      {"hy_v4_vl", kClamped},
      {"exaone_moe", {ActivationKind::kSwigluClamped, "swiglu_limits", true}},
      {"step3p5", kStep},
      {"step3p7", kStep},
      {"step5", kStep},
      {"step5_vl", kStep},
      {"bailing_hybrid", {ActivationKind::kSwigluStep, "expert_swiglu_limit_list", true}}};
  if (name == "swigluoai" || name == "swigluoai_uninterleave") return kGptOss;
  const auto found = formulas.find(type);
  return found != formulas.end() ? std::optional(found->second) : std::nullopt;
}

// Their experts do more than their configs show.
const char* unsupported_part(const std::string& type) {
  if (type == "ergo" || type == "muse_spark") return "normalize each expert's output";
  return type.starts_with("inkling2") ? "have a soft-capped SwiGLU of their own" : nullptr;
}

// Whether a key sounds as if it were about the routed experts' activation or their output.
bool may_change_experts(const std::string& key) {
  const auto words = [](const char* any) { return std::regex(fmt::format("(^|_)({})(_|$)", any)); };
  static const std::regex elsewhere = words(
      "router|routing|gating|share|shared|dense|vision|visual|audio|projector|attn|attention|"
      "mamba|conv|logits?|dropout|loss|sparsity|checkpointing|offload|fused|fusion");
  static const std::regex named = words("swiglu|geglu|reglu|glu|situ|polynorm|xielu|zero_expert");
  static const std::regex place = words("experts?|moe|mlp|ffn");
  static const std::regex activation = words("act|activation|silu|gelu|relu");
  static const std::regex bound = words("limits?|clamp|clip|softcap|softcapping|cap");
  static const std::regex constant = words("alpha|beta|scale|offset");
  const auto has = [&](const std::regex& part) { return std::regex_search(key, part); };
  constexpr size_t kLongestKey = 200;  // std::regex recurses over its text.
  if (key.size() > kLongestKey) return false;
  static const std::regex weighs_input = words("weights?_on_input|before_experts?");
  if (has(weighs_input)) return true;
  if (has(elsewhere)) return false;
  return has(named) || (has(place) && (has(activation) || has(bound))) ||
         (has(activation) && (has(bound) || has(constant)));
}

bool is_unset(const Json& value) {
  const auto is_nothing = [](const Json& own) { return own.is_null() || own == false || own == 0; };
  return value.is_array() ? std::all_of(value.begin(), value.end(), is_nothing) : is_nothing(value);
}

// Reads keys, and remembers which.
class Reader {
 public:
  Reader(const Config& config, std::string layer) : config_(&config), layer_(std::move(layer)) {}

  const Json& take(const char* key) {
    taken_.insert(key);
    return config_->find({key});
  }

  float positive(const char* key, float otherwise) {
    const Json& value = take(key);
    if (value.is_null()) return otherwise;
    if (!value.is_number() || value <= 0) {
      refuse(config_->path(), "{} must be a positive number, not {}", key, value.dump());
    }
    return value;
  }

  // Zero stands for none.
  float limit(const Formula& formula, float otherwise) {
    const Json& given = take(formula.limit_key);
    if (given.is_null()) return formula.by_layer ? INFINITY : otherwise;
    const Json& value = formula.by_layer ? own_entry(given, formula.limit_key) : given;
    if (!value.is_null() && (!value.is_number() || value < 0)) {
      refuse(config_->path(), "{} must hold numbers that aren't negative, not {}",
             formula.limit_key, value.dump());
    }
    return is_unset(value) ? INFINITY : value.get<float>();
  }

  void refuse_the_rest() const {
    for (const auto& [key, value] : config_->keys()) {
      if (taken_.contains(key) || is_unset(*value) || !may_change_experts(key)) continue;
      refuse(config_->path(),
             "{} may change what the experts compute, and its meaning for model_type '{}' is not "
             "known",
             key, config_->model_type());
    }
  }

 private:
  const Json& own_entry(const Json& list, const char* key) const {
    static const std::regex numbered(R"((?:^|\.)layers\.(\d{1,6})\.)");
    static const Json none;
    std::smatch match;
    if (!list.is_array() || !std::regex_search(layer_, match, numbered)) {
      refuse(config_->path(), "{} must be a list with an entry for {}", key, layer_);
    }
    // The layers that predict further tokens follow the model's own, and most lists end before
    // them.
    const int64_t layers = config_->size_or({"num_hidden_layers"}, 0);
    const bool predicts = layer_.starts_with("mtp.") || layer_.find(".mtp.") != std::string::npos;
    const int64_t index = std::stoll(match[1]) + (predicts ? layers : 0);
    if (index < std::ssize(list)) return list[index];
    if (index < layers && !list.empty()) {
      refuse(config_->path(), "{} has {} entries, and so none for {}", key, list.size(), layer_);
    }
    return none;
  }

  const Config* config_;
  std::string layer_;
  std::set<std::string> taken_;
};

Activation limited_activation(Formula formula, Reader& reader, const Config& config) {
  if (formula.kind == ActivationKind::kSwigluStep && reader.take("limit_after_act") == false) {
    formula.kind = ActivationKind::kSwigluClamped;
  }
  Activation activation = Activation::of(formula.kind);
  if (formula.kind == ActivationKind::kGptOss) {
    // It is added to up.
    const Json& beta = reader.take("swiglu_beta");
    if (!beta.is_null() && beta != 0 && beta != 1) {
      refuse(config.path(), "swiglu_beta must be 0 or 1, not {}", beta.dump());
    }
    const float alpha = reader.positive("swiglu_alpha", activation.alpha);
    if (beta == 0) activation = Activation::of(ActivationKind::kSwigluClamped).limited_to(7);
    activation.alpha = alpha;
  }
  const float limit = reader.limit(formula, activation.limit);
  if (limit == INFINITY && formula.kind != ActivationKind::kGptOss) return {};
  return activation.limited_to(limit);
}

Activation named_activation(const std::string& name, Reader& reader, const Config& config) {
  static const std::map<std::string, ActivationKind> kinds = {
      {"silu", ActivationKind::kSwiglu},     {"swish", ActivationKind::kSwiglu},
      {"relu2", ActivationKind::kRelu2},     {"gelu_pytorch_tanh", ActivationKind::kGeglu},
      {"gelu_new", ActivationKind::kGeglu},  {"gelu_tanh", ActivationKind::kGeglu},
      {"gelu_fast", ActivationKind::kGeglu}, {"situ", ActivationKind::kSitu}};
  const auto found = kinds.find(name);
  if (found == kinds.end()) {
    refuse(config.path(), "the experts' activation (hidden_act) '{}' is not supported", name);
  }
  Activation activation = Activation::of(found->second);
  // Only SiTU uses them, and they say so.
  activation.beta = reader.positive("activation_situ_beta", activation.beta);
  activation.linear_beta = reader.positive("activation_situ_linear_beta", activation.linear_beta);
  return activation;
}

}  // namespace

MoeOptions moe_options(const Config& config, const std::string& layer) {
  const std::string type = config.model_type();
  if (const char* part = unsupported_part(type)) {
    refuse(config.path(), "the experts of model_type '{}' {}, which is not supported", type, part);
  }
  Reader reader(config, layer);
  reader.take("mlp_hidden_act");
  std::string name =
      config.text({"mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function"});
  if (name.empty() && type == "lfm2_moe") name = "silu";

  const std::optional<Formula> formula = formula_of(type, name);
  // Their configs say "silu", or nothing.
  if (formula && !name.empty() && name != "silu" && name != "swish" &&
      !name.starts_with("swigluoai")) {
    refuse(config.path(), "hidden_act '{}' is not supported for model_type '{}'", name, type);
  }
  const Activation activation = formula ? limited_activation(*formula, reader, config)
                                        : named_activation(name, reader, config);
  reader.refuse_the_rest();
  // routed_scaling_factor is left to the router, where transformers and vLLM apply it.
  return {.activation = activation, .weights_on_input = type == "llama4"};
}

}  // namespace anyfp4::core
