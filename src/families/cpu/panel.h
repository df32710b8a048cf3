// The CPU's inner kernel: one strip of weights against some tokens.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "pack/packed.h"

namespace anyfp4::core::cpu {

using StripSums = std::array<float, kStripRows>;

// Tokens go in groups of six, whose running sums leave AVX2's sixteen registers enough to decode
// with. A last group that is smaller may add in another order.
constexpr int kMostTokens = 6;

// sums[token][r] = the sum over `inputs` columns of code x stored scale x x[token], for row
// first_row + r.
using MultiplyStrip = void (*)(const Packed& weights, int expert, int first_row, int inputs,
                               std::span<const float* const> x, StripSums* sums);

// One for each instruction set that this processor has, the best first.
const std::vector<MultiplyStrip>& strip_kernels();

}  // namespace anyfp4::core::cpu
