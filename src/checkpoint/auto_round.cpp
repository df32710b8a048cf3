// Intel AutoRound's own format. Its tensors are those of compressed-tensors.

#include <sstream>
#include <unordered_map>

#include "checkpoint/dialects.h"

namespace anyfp4::core {
namespace {

std::optional<Scheme> scheme_of_settings(const Json& settings) {
  const auto is_float = [](const std::string& type) {
    return type.find("fp") != std::string::npos;
  };
  const std::string type = lower_text(settings, "data_type");
  if (whole_number(settings, "bits", 16) != 4 || !is_float(type)) return {};
  require(type.starts_with("nv_fp") || type.starts_with("mx_fp"),
          "FP4 weights of data_type '{}' are not supported", type);
  const int64_t bits = whole_number(settings, "act_bits", 16);
  return checked_scheme(
      type.starts_with("nv") ? Format::kNvfp4 : Format::kMxfp4,
      whole_number(settings, "group_size", 0),
      precision_of_bits(is_float(lower_text(settings, "act_data_type")) ? bits : 16));
}

}  // namespace

std::optional<Quantization> read_auto_round(const Config& config) {
  if (quant_method(config) != "auto-round") return {};
  Json usual = config.find({"quantization_config"});
  for (const char* key :
       {"rotation_config", "hadamard_config", "transform_config", "spinquant_config"}) {
    require(member(usual, key).empty(), "{} asks for rotations, which are not supported", key);
  }
  const Json extra = member(usual, "extra_config");
  usual.erase("extra_config");

  // An entry holds only what differs.
  std::unordered_map<std::string, std::optional<Scheme>> schemes;
  for (const auto& [module, changes] : extra.items()) {
    Json settings;
    for (const char* key : {"bits", "data_type", "group_size", "act_bits", "act_data_type"}) {
      settings[key] = member(changes.contains(key) ? changes : usual, key);
    }
    schemes[module] = scheme_of_settings(settings);
  }
  // The usual settings hold within the blocks that are named or, if none is, for all but the head.
  const Json& named = member(usual, "block_name_to_quantize");
  const Json blocks = named.empty() ? Json() : named.flatten();  // Text, or lists of it.
  const std::optional<Scheme> scheme = scheme_of_settings(usual);
  for (const std::string names : blocks) {
    std::istringstream list(names);
    for (std::string name; std::getline(list >> std::ws, name, ',');)
      schemes.try_emplace(name, scheme);
  }
  schemes.try_emplace("lm_head");
  const auto scheme_of =
      [schemes, otherwise = blocks.empty() ? scheme : std::nullopt](const std::string& module) {
        for (std::string name = module; !name.empty(); name = parent_of(name)) {
          if (const auto found = schemes.find(name); found != schemes.end()) return found->second;
        }
        return otherwise;
      };
  return Quantization{"auto-round", scheme_of, kCompressedNames};
}

}  // namespace anyfp4::core
