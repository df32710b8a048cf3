// The plain FP64 computation that defines every result, and how far a kernel may be from it.
// It reads weights as they were given and shares no code with packing or the kernels.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "format/weight.h"

namespace anyfp4::core {

// Row-major [tokens, outputs]. A result is right if it is within `tolerance` of `value`.
struct Expected {
  std::vector<double> value;
  std::vector<double> tolerance;
};

void dequantize_row(const Weight& weight, int64_t expert, int64_t row, std::span<double> out);

double reference_activation(const Activation& activation, double gate, double up);

// `x` is [tokens, inputs], holding values of `dtype`.
Expected reference_linear(const LayerSpec& spec, Dtype dtype, Arithmetic arithmetic,
                          std::span<const float> x);

// `experts` and `weights` are [tokens, top_k]. An index that names no expert is an empty slot.
// `shared_weights` is [tokens], or empty for ones.
Expected reference_moe(const LayerSpec& spec, Dtype dtype, Arithmetic arithmetic,
                       std::span<const float> x, std::span<const int64_t> experts,
                       std::span<const float> weights, std::span<const float> shared_weights = {});

}  // namespace anyfp4::core
