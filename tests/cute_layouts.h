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

// For tcgen05: its instruction for 128 rows and 64 tokens, and its descriptor of swizzled rows of
// 128 bytes at address 0.
uint32_t cute_instruction(InputFormat input, Dtype dtype);
uint64_t cute_input_descriptor();

// Addresses in tensor memory: of a thread's register in a store or a load, and of the first scale
// of a row or token, in the lanes of one of four warps.
uint32_t cute_stored_cell(int thread, int index);
uint32_t cute_loaded_cell(int thread, int index);
uint32_t cute_scale_cell(int index, int warp);

}  // namespace anyfp4::core
