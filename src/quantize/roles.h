// What a model's matrices are for. Its files don't say, so their names and shapes must.
#pragma once

#include <optional>

#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"

namespace anyfp4::core {

// Why a matrix isn't taken for a linear layer of the language model, or null if it is.
const char* reason_in_name(const std::string& module, int64_t layers);

// Engines fuse modules that read the same input, and then keep only one global scale.
std::string scale_group_of(const std::string& module);

// GPT-2's layers are [inputs, outputs]. Other models have the same names the usual way round.
bool has_conv1d_layers(const Tensors& tensors);
bool is_named_as_conv1d(const std::string& module);

// A tensor with one projection of all experts.
struct StackName {
  std::string container;   // ends in "experts"
  std::string projection;  // gate_up_proj, gate_proj, up_proj or down_proj
};
std::optional<StackName> parse_stack_name(const Tensor& tensor);

// Whether a stack is [experts, inputs, outputs].
bool is_transposed(const StackName& stack, const Tensors& tensors, const Config& config);

}  // namespace anyfp4::core
