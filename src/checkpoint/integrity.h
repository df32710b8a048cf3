// Whether a checkpoint's FP4 matrices are all that its config and its other tensors say they are.
#pragma once

#include "checkpoint/dialects.h"

namespace anyfp4::core {

// Refuses one that contradicts its declaration, or that lacks a bias or a pre_quant_scale.
void check_modules(const std::map<std::string, Module>& modules, const Tensors& tensors,
                   const Config& config, const Quantization& quantization);

// Refuses a tensor that no dialect claimed if it is a scale whose weights are missing.
void check_orphan(const Tensor& tensor, const Tensors& tensors);

}  // namespace anyfp4::core
