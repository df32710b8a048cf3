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
    : path_(config_path(folder)), json_(read_json(path_)) {
  // No engine builds such a model, so nothing of ours should pass it.
  for (const char* key :
       {"hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim",
        "num_attention_heads", "num_key_value_heads", "num_hidden_layers", "vocab_size"}) {
    if (find({key}).is_string()) size({key});
  }
}

Config Config::of_text(std::string_view text) {
  return {"config.json", parse_json(text, "config.json")};
}

const Json& Config::language_model() const {
  for (const char* key : {"text_config", "llm_config", "language_config"}) {
    if (const Json& own = member(json_, key); own.is_object()) return own;
  }
  return member(member(json_, "thinker_config"), "text_config");
}

const Json& Config::find(Keys keys) const {
  for (const Json* scope : {&language_model(), &json_}) {
    for (const char* key : keys) {
      if (const Json& value = member(*scope, key); !value.is_null()) return value;
    }
  }
  return member(json_, *keys.begin());
}

int64_t Config::size_or(Keys keys, int64_t otherwise) const {
  const Json& given = find(keys);
  // Hunyuan repeats a number for each layer.
  const bool repeated = given.is_array() && !given.empty() &&
                        std::count(given.begin(), given.end(), given[0]) == std::ssize(given);
  const Json& value = repeated ? given[0] : given;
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

std::map<std::string, const Json*> Config::keys() const {
  std::map<std::string, const Json*> all;
  for (const Json* scope : {&language_model(), &json_}) {
    if (!scope->is_object()) continue;
    for (const auto& [key, value] : scope->items()) all.try_emplace(key, &value);
  }
  return all;
}

bool Config::flag(Keys keys) const {
  const Json& value = find(keys);
  if (value.is_null()) return false;
  if (!value.is_boolean() && value != 0 && value != 1) {
    refuse(path_, "{} must be true or false, not {}", *keys.begin(), value.dump());
  }
  return value == true || value == 1;
}

std::string Config::model_type() const {
  const std::string type = text({"model_type"});
  // OpenAI's original layout has a config of its own, with no model_type.
  if (type.empty() && json_.contains("experts_per_token")) return "gpt_oss";
  return type.ends_with("_text") ? type.substr(0, type.size() - 5) : type;
}

int64_t Config::experts() const {
  return size_or({"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"}, 0);
}

int64_t Config::top_k() const {
  const int64_t top_k =
      size({"num_experts_per_tok", "top_k_experts", "num_experts_per_token", "experts_per_token",
            "moe_top_k", "moe_topk", "moe_k", "n_activated_experts", "num_selected_experts"});
  if (experts() > 0 && top_k > experts()) {
    refuse(path_, "top-k {} is more than the {} experts", top_k, experts());
  }
  return top_k;
}

}  // namespace anyfp4::core
