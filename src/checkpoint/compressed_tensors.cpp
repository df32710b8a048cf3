// compressed-tensors (llm-compressor). Its global scales are reciprocals of ModelOpt's.

#include <algorithm>
#include <regex>

#include "checkpoint/dialects.h"

namespace anyfp4::core {
namespace {

// std::regex recurses over both its pattern and its text.
constexpr size_t kLongestRegexText = 1024;

// A module's exact name, "re:" and a regular expression that matches its start, or a class name.
class Target {
 public:
  explicit Target(std::string text) : text_(std::move(text)) {
    if (!text_.starts_with("re:")) return;
    require(text_.size() <= kLongestRegexText, "a pattern is over {} characters long",
            kLongestRegexText);
    try {
      // With libstdc++'s usual backtracking, a short pattern could take years.
      regex_ =
          std::regex(text_.substr(3), std::regex::ECMAScript | std::regex_constants::__polynomial);
    } catch (const std::regex_error& error) {
      fail(ANYFP4_INVALID_ARGUMENT, "the pattern '{}' is not understood: {}", text_, error.what());
    }
  }

  bool matches(const std::string& module) const {
    if (!regex_) return text_ == module || text_ == "Linear";
    return std::regex_search(module.substr(0, kLongestRegexText), *regex_,
                             std::regex_constants::match_continuous);
  }

  // Where groups overlap, the producer prefers names, then patterns by alphabet, then classes.
  std::pair<int, std::string_view> rank() const {
    return {regex_ ? 1 : text_ == "Linear" ? 2 : 0, text_};
  }

 private:
  std::string text_;
  std::optional<std::regex> regex_;
};

std::optional<Scheme> scheme_of_group(const Json& group) {
  const auto is_float = [](const Json& tensor, int bits) {
    return member(tensor, "type") == "float" && member(tensor, "num_bits") == bits;
  };
  const Json& weights = member(group, "weights");
  if (!is_float(weights, 4)) return {};
  const Json& size = member(weights, "group_size");
  const int block = size.is_number_integer() ? size.get<int>() : 0;
  require(block == 16 || block == 32, "FP4 weights with group_size {} are not supported",
          size.dump());
  const Json& inputs = member(group, "input_activations");
  return Scheme{member(weights, "strategy") == "tensor_group" ? Format::kNvfp4 : Format::kMxfp4,
                block,
                is_float(inputs, 4)   ? Precision::kA4
                : is_float(inputs, 8) ? Precision::kA8
                                      : Precision::kA16};
}

}  // namespace

std::optional<Quantization> read_compressed_tensors(const Config& config) {
  if (quant_method(config) != "compressed-tensors") return {};
  const Json& section = config.find({"quantization_config"});
  require(member(section, "transform_config").empty(),
          "transform_config asks for rotations, which are not supported");
  require(member(section, "sparsity_config").empty(),
          "sparsity_config asks for sparse weights, which are not supported");

  // The first that matches decides, so what is ignored goes in front.
  std::vector<std::pair<Target, std::optional<Scheme>>> rules;
  for (const std::string text : member(section, "ignore")) rules.emplace_back(text, std::nullopt);
  const auto ignored = std::ssize(rules);
  for (const Json& group : member(section, "config_groups")) {
    for (const std::string text : member(group, "targets")) {
      rules.emplace_back(text, scheme_of_group(group));
    }
  }
  std::sort(rules.begin() + ignored, rules.end(),
            [](const auto& a, const auto& b) { return a.first.rank() < b.first.rank(); });
  return Quantization{"compressed-tensors",
                      [rules](const std::string& module) -> std::optional<Scheme> {
                        for (const auto& [target, scheme] : rules) {
                          if (target.matches(module)) return scheme;
                        }
                        return {};
                      }};
}

void scan_compressed_tensors(Scanner& scanner, const Tensor& tensor) {
  // INT4 has the same name, in I32.
  if (!tensor.name.ends_with(".weight_packed") || tensor.dtype != "U8") return;
  const std::string name = parent_of(tensor.name);
  Module& module = scanner.add_matrix(name, tensor, scanner.need(tensor, name + ".weight_scale"));
  module.scales_divide = true;
  if (module.shape.format == Format::kNvfp4) {
    module.global_scale = scanner.need_floats(tensor, name + ".weight_global_scale", {1});
    module.input_scale = scanner.floats(name + ".input_global_scale", {1});
  }
  scanner.ignore(name + ".weight_shape");
}

}  // namespace anyfp4::core
