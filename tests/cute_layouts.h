// CuTe's layouts, as an oracle that we didn't write.
#pragma once

#include <cstdint>

#include "format/types.h"

namespace anyfp4::core {

enum class MmaOperand { kA, kB, kSums, kAScales, kBScales };

// Which element of SM120's MMA a lane's `index`-th is: row + 16 column for A and its scales,
// token + 8 column for B and its scales, and row + 16 token for the sums. A lane has a scale for
// each column.
int cute_element(InputFormat input, MmaOperand operand, int lane, int index);

// Where tcgen05 looks for the scale of one element of a matrix.
int cute_scale_offset(InputFormat input, int rows, int columns, int row, int column);

}  // namespace anyfp4::core
