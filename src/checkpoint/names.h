// What a module's name tells about it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace anyfp4::core {

// "a.b.c" gives "a.b", and "a" gives "".
std::string parent_of(const std::string& name);

// "model.layers.7.mlp" gives "model.layers.*.mlp".
std::string without_numbers(const std::string& name);

struct ExpertName {
  std::string container;  // ends in "experts"
  int64_t expert = 0;
  std::string projection;
};

// Of "x.experts.7.up_proj", or "x.experts.up_proj.7".
std::optional<ExpertName> parse_expert_name(const std::string& module);

// Its rows are looked up, not multiplied.
bool is_embedding(const std::string& module);

// A vision or audio tower, or multi-token prediction, which may follow the model's own `layers`.
bool is_beside_language_model(const std::string& module, int64_t layers);

}  // namespace anyfp4::core
