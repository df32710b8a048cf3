// What changes in the reference when a GEMM runs on FP8 tensor cores.
#pragma once

#include <span>
#include <vector>

#include "format/weight.h"

namespace anyfp4::core {

// The exact result, and how far from it correct arithmetic can be.
struct Bounded {
  double value = 0;
  double error = 0;
};
using Values = std::vector<Bounded>;

// These two replace a row with FP8 values, and return what those must be multiplied by.
double quantize_activations(Values& row, float static_scale);
double quantize_weights(const Weight& weight, int64_t expert, int64_t row,
                        std::span<double> dequantized);

// How much Hopper's FP8 accumulator can lose of a dot product of such rows. It is zero if the
// products are exactly summable there.
double fp8_accumulation_error(std::span<const double> weights, std::span<const Bounded> x);

}  // namespace anyfp4::core
