// The CPU's inner kernel: one strip of weights against some tokens.
#pragma once

#include <array>
#include <span>

#include "pack/packed.h"

namespace anyfp4::core {

using StripSums = std::array<float, kStripRows>;

// sums[token][r] = the sum over `inputs` columns of code x stored scale x x[token], for row
// first_row + r. Runs on the best instruction set that the processor has.
void multiply_strip(const Packed& weights, int expert, int first_row, int inputs,
                    std::span<const float* const> x, StripSums* sums);

}  // namespace anyfp4::core
