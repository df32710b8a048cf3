// The order of the columns in a row of FP8 activations.
//
// An MMA sums over K in any order, so long as both operands agree. Quantizing rewrites x anyway, so
// it puts x in the order that is cheapest for the weights: of each 128 columns, lane t of an MMA
// quad takes all of chunk t. It then decodes a scale once for a whole block, and word j of the
// chunk becomes the lane's two registers in the j-th MMA.
#pragma once

#include "pack/layout.h"

namespace anyfp4::core {

constexpr int kFp8GroupColumns = 4 * kChunkColumns;

// A warp puts eight groups in this order at a time. Padding keeps them in different banks.
constexpr int kFp8GroupsBytes = 8 * (kFp8GroupColumns + 16);

// Rows of every quantized format are padded with zeros to whole groups.
constexpr int64_t quantized_row_bytes(InputFormat format, int64_t columns) {
  return round_up(columns, kFp8GroupColumns) / 8 * bits_of(format);
}

// The nibble of a word that becomes byte `byte` of register `half`. A register is looked up in one
// block's table, and in the tiled layout a word's bytes alternate between two blocks of 16.
constexpr int fp8_nibble(int block, int half, int byte) {
  return block == 16 ? 2 * half + byte % 2 + byte / 2 * 4 : 4 * half + byte;
}

// The column of its chunk that this byte stands for.
constexpr int fp8_column(int block, int word, int half, int byte) {
  const int nibble = fp8_nibble(block, half, byte);
  return nibble % 4 * 8 + 2 * word + nibble / 4;
}

// Where in a group the MMA expects the four bytes of that register.
constexpr int fp8_offset(int chunk, int word, int half) {
  return 32 * word + 16 * half + 4 * chunk;
}

}  // namespace anyfp4::core
