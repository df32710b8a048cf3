// Where block-scaled activations lie. Codes are plain rows, low nibble first.
#pragma once

#include "format/block_scaled.h"
#include "pack/fp8_order.h"

namespace anyfp4::core {

// SM120's kernels gather rows, so each row's scales are together. A grouped GEMM has them in the
// order of BlackwellLayout::swizzle().
constexpr int64_t block_scales_in_row(InputFormat format, int64_t columns) {
  return round_up(columns, kFp8GroupColumns) / block_of(format);
}

// A group's scales start at a multiple of 128 rows. This leaves each group room, and needs no sum
// over the groups before it.
constexpr int64_t first_scale_row(int64_t group, int64_t first_row) {
  return (first_row / BlackwellLayout::kRowMultiple + group) * BlackwellLayout::kRowMultiple;
}

// Where a kernel widens FP4 weights to bytes, masking gives a word's even columns and its odd ones.
// So there a block of MXFP8 has its even columns first.
constexpr int widened_column(int byte) { return byte % 16 * 2 + byte / 16; }

}  // namespace anyfp4::core
