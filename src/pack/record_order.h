// Block-scaled activations for kernels that gather them.
//
// A row is a run of *records*. Each has the codes of a few MMAs, 32 bytes apiece, and then a word
// of scales for each MMA, padded to 16 bytes. So copies of one size gather both.
//
// An MMA sums over K in any order, so long as both operands agree and each block stays whole. So x
// takes the order in which a lane finds the weights, and that depends on their layout.
#pragma once

#include "format/block_scaled.h"
#include "pack/block_order.h"
#include "pack/packed.h"

namespace anyfp4::core {

struct Records {
  InputFormat format;
  Layout layout;

  // The tiled layout's kernels have little shared memory. There records of 80 bytes lie side by
  // side, which also keeps them from bank conflicts.
  constexpr int mmas() const { return layout == Layout::kTiled ? 2 : 4; }
  constexpr int code_bytes() const { return 32 * mmas(); }
  constexpr int bytes() const { return code_bytes() + 16; }
  constexpr int columns() const { return code_bytes() * 8 / bits_of(format); }
  constexpr int64_t row_bytes(int64_t row) const { return ceil_div(row, columns()) * bytes(); }

  // A word for each chunk, while an MoE's intermediate waits for its rows' scales.
  constexpr int64_t wide_scale_bytes(int64_t row) const {
    if (!has_row_scale(format)) return 0;
    return round_up(round_up(row, columns()) / kChunkColumns * 4, 16);
  }

  // Which of a chunk's columns takes each of its 32 places. In the tiled layout:
  //   MXFP4  A word of the weights is a register as it is.
  //   MXFP8  Masking widens a word's even nibbles into one register, and its odd ones into another.
  //   NVFP4  A word's even bytes are of one block and its odd ones of the next, but a register must
  //          be of one. So it takes half of two words.
  constexpr int column_at(int place) const {
    if (layout != Layout::kTiled) {
      return format == InputFormat::kMxfp8 ? widened_column(place) : place;
    }
    int word = place / 8;
    int nibble = place % 8;
    if (format == InputFormat::kMxfp8) {
      word = place / 4 % 4;
      nibble = place % 4 * 2 + place / 16;
    } else if (format == InputFormat::kNvfp4) {
      word = place / 4 % 4;
      nibble = place / 2 % 2 * 4 + place / 16 * 2 + place % 2;
    }
    return nibble % 4 * 8 + 2 * word + nibble / 4;
  }

  // Where a block comes among a record's. A lane's two words of tiled NVFP4 give it registers in
  // both halves of an MMA, so there the second and third of every four blocks change places.
  constexpr int place_of_block(int block) const {
    const bool exchanged = format == InputFormat::kNvfp4 && layout == Layout::kTiled;
    return exchanged ? (block & 4) + block % 2 * 2 + block / 2 % 2 : block;
  }

  constexpr int scale_offset(int place) const {
    const int to_an_mma = columns() / mmas() / block_of(format);
    return code_bytes() + place / to_an_mma * 4 + place % to_an_mma;
  }
};

// The MMA takes NVFP4's scales in E4M3, which has no 480. Halved, the tiled layout's are normal
// numbers there if their rows' span is at most this.
constexpr int kWidestHalvedSpan = 13;

// Four at once. Those scales all have their top bit set, and adding one to the other four bits of
// the exponent gives E4M3's. kE5M3Zero carries out of them, and leaves zero. A byte without that
// bit belongs to codes that are all zeros, and could come out as a NaN, so `tops` clears it: each
// of its bytes is 255 where that bit is set, and otherwise 0.
constexpr uint32_t halved_scales(uint32_t stored, uint32_t tops) {
  constexpr uint32_t kLowBits = 0x7F7F7F7F;
  return ((stored & kLowBits) + 0x08080808) & kLowBits & tops;
}

}  // namespace anyfp4::core
