// The public spelling of each enumeration.
#pragma once

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "base/error.h"
#include "format/activation.h"
#include "format/types.h"

namespace anyfp4::core {

// Each list is in the order of its enumeration.
constexpr auto names_of(Format) { return std::array{"nvfp4", "mxfp4"}; }
constexpr auto names_of(Precision) { return std::array{"a16", "a8", "a4"}; }
constexpr auto names_of(InputFormat) {
  return std::array{"16bit", "fp8", "mxfp8", "nvfp4", "mxfp4"};
}
constexpr auto names_of(Dtype) { return std::array{"bf16", "fp16", "fp32", "int32", "int64"}; }
constexpr auto names_of(Layout) { return std::array{"tiled", "blackwell", "panel"}; }
constexpr auto names_of(Scoring) { return std::array{"softmax", "sigmoid", "sqrt_softplus"}; }
constexpr auto names_of(ActivationKind) {
  return std::array{"swiglu", "swiglu_clamped", "gpt_oss", "geglu", "situ", "relu2", "swiglu_step"};
}

template <typename Enum>
const char* name_of(Enum value) {
  return names_of(value).at(static_cast<size_t>(value));
}

template <typename Enum>
Enum parse(std::string_view what, std::string_view text) {
  const auto names = names_of(Enum{});
  const auto found = std::find(names.begin(), names.end(), text);
  require(found != names.end(), "unknown {} '{}': use one of {}", what, text,
          fmt::join(names, ", "));
  return static_cast<Enum>(found - names.begin());
}

}  // namespace anyfp4::core
