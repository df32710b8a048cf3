#include "checkpoint/config.h"

#include <fmt/ranges.h>

#include <cmath>

#include "base/paths.h"

namespace anyfp4::core {
namespace {

// Far above any real size, and low enough that sums of products of two don't overflow.
constexpr int64_t kLargestSize = 1 << 24;

std::filesystem::path config_path(const std::filesystem::path& folder) {
  if (folder.extension() == ".gguf") refuse(folder, "GGUF files are not supported");
  std::error_code error;
  if (!std::filesystem::is_directory(folder, error)) {
    refuse(folder, "{}", error ? error.message() : "name the checkpoint's folder, not a file");
  }
  return path_in(folder, "config.json");
}

}  // namespace

Config::Config(const std::filesystem::path& folder)
    : path_(config_path(folder)), json_(read_json(path_)) {}

const Json& Config::find(Keys keys) const {
  for (const Json* scope : {&member(json_, "text_config"), &json_}) {
    for (const char* key : keys) {
      if (const Json& value = member(*scope, key); !value.is_null()) return value;
    }
  }
  return member(json_, *keys.begin());
}

int64_t Config::size_or(Keys keys, int64_t otherwise) const {
  const Json& value = find(keys);
  if (value.is_null()) return otherwise;
  const double number = value.is_number() ? value.get<double>() : -1;
  if (number < 0 || number > kLargestSize || number != std::floor(number)) {
    refuse(path_, "{} must be a whole number up to {}, not {}", fmt::join(keys, " or "),
           kLargestSize, value.dump());
  }
  return static_cast<int64_t>(number);
}

int64_t Config::size(Keys keys) const {
  const int64_t value = size_or(keys, 0);
  if (value == 0) refuse(path_, "{} is missing or zero", fmt::join(keys, " or "));
  return value;
}

std::string Config::text(Keys keys) const {
  const Json& value = find(keys);
  if (value.is_null()) return {};
  if (!value.is_string()) refuse(path_, "{} must be text, not {}", *keys.begin(), value.dump());
  return value;
}

float Config::constant(const char* key, float otherwise) const {
  const Json& value = find({key});
  if (value.is_null()) return otherwise;
  if (!value.is_number() || value <= 0) {
    refuse(path_, "{} must be a positive number, not {}", key, value.dump());
  }
  return value;
}

std::string Config::model_type() const {
  const std::string type = text({"model_type"});
  // OpenAI's original layout has a config of its own, with no model_type.
  if (type.empty() && json_.contains("experts_per_token")) return "gpt_oss";
  return type.ends_with("_text") ? type.substr(0, type.size() - 5) : type;
}

int64_t Config::experts() const {
  return size_or({"num_experts", "num_local_experts", "n_routed_experts"}, 0);
}

int64_t Config::top_k() const {
  const int64_t top_k =
      size({"num_experts_per_tok", "top_k_experts", "num_experts_per_token", "experts_per_token"});
  if (experts() > 0 && top_k > experts()) {
    refuse(path_, "top-k {} is more than the {} experts", top_k, experts());
  }
  return top_k;
}

MoeOptions Config::moe_options() const {
  const std::string type = model_type();
  const std::string name = text({"mlp_hidden_act", "hidden_activation", "hidden_act"});
  ActivationKind kind = ActivationKind::kSwiglu;
  if (type == "gpt_oss") {  // whose config says "silu"
    kind = ActivationKind::kGptOss;
  } else if (type == "deepseek_v4") {
    kind = ActivationKind::kSwigluClamped;
  } else if (!find({"swiglu_limit"}).is_null()) {
    refuse(path_,
           "swiglu_limit means different formulas in different models, and we don't know "
           "which one model_type '{}' uses",
           type);
  } else if (name == "relu2") {
    kind = ActivationKind::kRelu2;
  } else if (name == "gelu_pytorch_tanh") {
    kind = ActivationKind::kGeglu;
  } else if (name == "situ") {
    kind = ActivationKind::kSitu;
  } else if (name != "silu" && name != "swish") {
    refuse(path_, "the experts' activation (hidden_act) '{}' is not supported", name);
  }
  Activation activation = Activation::of(kind);
  activation.limit = constant("swiglu_limit", activation.limit);
  activation.beta = constant("activation_situ_beta", activation.beta);
  activation.linear_beta = constant("activation_situ_linear_beta", activation.linear_beta);
  // routed_scaling_factor is left to the router, where transformers and vLLM apply it.
  return {.activation = activation, .weights_on_input = type == "llama4"};
}

}  // namespace anyfp4::core
