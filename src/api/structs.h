// Between the C API's structs and the library's own types.
#pragma once

#include <algorithm>
#include <cstring>

#include "anyfp4/anyfp4.h"
#include "format/names.h"
#include "layer/layer.h"

namespace anyfp4::core {

template <typename T>
T* non_null(T* pointer, const char* name) {
  require(pointer != nullptr, "{} must not be null", name);
  return pointer;
}

// A caller built against an older header passes a shorter struct, and gets the defaults for the
// rest. One built against a newer header may pass a longer one, if it uses nothing that we lack.
template <typename T>
T read_struct(const T* given, const char* name) {
  T result{};
  if (given == nullptr) return result;
  require(given->size >= sizeof(size_t) && given->size <= 4096,
          "{}.size is {}; set it to the struct's sizeof", name, given->size);
  std::memcpy(&result, given, std::min(given->size, sizeof(T)));
  const auto* bytes = reinterpret_cast<const uint8_t*>(given);
  require(std::all_of(bytes + std::min(given->size, sizeof(T)), bytes + given->size,
                      [](uint8_t byte) { return byte == 0; }),
          "{} sets a field that anyfp4 " ANYFP4_VERSION " doesn't have", name);
  return result;
}

// Likewise, a shorter struct gets the fields that it has.
template <typename T>
void write_struct(T* to, const char* name, T value) {
  require(non_null(to, name)->size >= sizeof(size_t),
          "{}.size is {}; set it to the struct's sizeof", name, to->size);
  value.size = to->size;
  std::memcpy(to, &value, std::min(to->size, sizeof(T)));
}

inline std::string_view text_or_empty(const char* text) { return text != nullptr ? text : ""; }

template <typename Enum>
std::optional<Enum> parse_optional(const char* what, const char* text) {
  if (text == nullptr) return {};
  return parse<Enum>(what, text);
}

Dtype to_dtype(int64_t value);
Weight to_weight(const anyfp4_weight* pointer, const std::string& name);
std::vector<Weight> to_gate_and_up(const anyfp4_weight* gate, const anyfp4_weight* up,
                                   const std::string& prefix = "");
std::vector<Weight> to_shared(const anyfp4_moe_options* pointer);
anyfp4_weight view_of(const Weight& weight);  // of its one matrix
MoeOptions to_moe_options(const anyfp4_moe_options* pointer);
anyfp4_moe_options from_moe_options(const MoeOptions& options);
Allocator to_allocator(const anyfp4_layer_options& options, const Backend& backend);
LogitsStep to_logits(const anyfp4_logits_call& given);
RouteStep to_route(const anyfp4_route_call& given);
Call to_call(const anyfp4_call* pointer);

}  // namespace anyfp4::core
