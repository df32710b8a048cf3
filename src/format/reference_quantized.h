// What changes in the reference when a GEMM's activations are quantized.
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

// Replaces a row with values of the format, block scales included, and returns what those must be
// multiplied by.
double quantize_activations(Values& row, InputFormat input, float static_scale);

// The same for weights, beside InputFormat::kFp8.
double quantize_weights(const Weight& weight, int64_t expert, int64_t row,
                        std::span<double> dequantized);

// How much the FP8 accumulator of SM89 and SM90 can lose of a dot product of such rows. It is zero
// if the products are exactly summable there.
double fp8_accumulation_error(std::span<const double> weights, std::span<const Bounded> x);

}  // namespace anyfp4::core
