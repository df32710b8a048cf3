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

struct Group {
  std::optional<Scheme> scheme;
  int64_t bits = 16;  // of a weight
};

std::optional<Scheme> scheme_of_group(const Json& group) {
  const auto float_bits = [](const Json& tensor) {
    const int64_t bits = whole_number(tensor, "num_bits", 8);
    return lower_text(tensor, "type") == "float" ? bits : 16;
  };
  const Json& weights = member(group, "weights");
  if (float_bits(weights) != 4) return {};
  require(member(weights, "symmetric") != false,
          "FP4 weights that aren't symmetric are not supported");
  const int64_t block = whole_number(weights, "group_size", 0);
  // The producer works the strategy out if it isn't given, and only NVFP4 has blocks of 16.
  const bool nvfp4 = lower_text(weights, "strategy") == "tensor_group" || block == 16;
  return checked_scheme(nvfp4 ? Format::kNvfp4 : Format::kMxfp4, block,
                        precision_of_bits(float_bits(member(group, "input_activations"))));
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
  std::vector<std::pair<Target, Group>> rules;
  for (const std::string text : member(section, "ignore")) rules.emplace_back(text, Group{});
  const auto ignored = std::ssize(rules);
  for (const Json& group : member(section, "config_groups")) {
    const Group own{scheme_of_group(group), whole_number(member(group, "weights"), "num_bits", 16)};
    for (const std::string text : member(group, "targets")) rules.emplace_back(text, own);
  }
  std::sort(rules.begin() + ignored, rules.end(),
            [](const auto& a, const auto& b) { return a.first.rank() < b.first.rank(); });
  const auto group_of = [rules](const std::string& module) {
    for (const auto& [target, group] : rules) {
      if (target.matches(module)) return group;
    }
    return Group{};
  };
  return Quantization{"compressed-tensors",
                      [group_of](const std::string& module) { return group_of(module).scheme; },
                      kCompressedNames,
                      [group_of](const std::string& module) { return group_of(module).bits; }};
}

void scan_compressed_tensors(Scanner& scanner, const Tensor& tensor) {
  if (scan_linear(scanner, tensor, kCompressedNames) == nullptr) return;
  scanner.ignore(parent_of(tensor.name) + ".weight_shape");
}

}  // namespace anyfp4::core
