#include "checkpoint/names.h"

#include <algorithm>
#include <charconv>
#include <regex>

namespace anyfp4::core {

std::string parent_of(const std::string& name) {
  const size_t dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(0, dot);
}

std::string without_numbers(const std::string& name) {
  std::string result;
  for (size_t first = 0; first <= name.size();) {
    const size_t end = std::min(name.find('.', first), name.size());
    const bool number = end > first && name.find_first_not_of("0123456789", first) >= end;
    if (first > 0) result += '.';
    result += number ? "*" : name.substr(first, end - first);
    first = end + 1;
  }
  return result;
}

std::optional<ExpertName> parse_expert_name(const std::string& module) {
  const std::string numbered = parent_of(module);
  ExpertName name{.container = parent_of(numbered)};
  if (name.container != "experts" && !name.container.ends_with(".experts")) return {};
  std::string number = numbered.substr(name.container.size() + 1);
  name.projection = module.substr(numbered.size() + 1);
  if (number.ends_with("_proj") || number == "w1" || number == "w2" || number == "w3") {
    std::swap(number, name.projection);
  }
  const char* end = number.data() + number.size();
  const auto parsed = std::from_chars(number.data(), end, name.expert);
  if (parsed.ec != std::errc() || parsed.ptr != end || name.expert < 0) return {};
  return name;
}

bool is_embedding(const std::string& module) {
  static const std::regex embedding(R"((^|[._])(embed\w*|wte|wpe)(\.\d+)?$)");
  return std::regex_search(module, embedding);
}

bool is_beside_language_model(const std::string& module, int64_t layers) {
  static const std::regex other_model(
      R"((^|\.)(vis(ion|ual)|audio|image_|vqmodel|multi_?modal|mm_|connector|mtp))");
  static const std::regex layer_number(R"((?:^|\.)layers\.(\d{1,9})\.)");
  std::smatch number;
  return std::regex_search(module, other_model) ||
         (layers > 0 && std::regex_search(module, number, layer_number) &&
          std::stoll(number[1]) >= layers);
}

}  // namespace anyfp4::core
