// Block-scaled activations for weights in the tiled layout.
//
// An MMA sums over K in any order, so long as both operands agree and each block stays whole. So x
// takes the order in which a lane finds the weights, which were laid out for 16-bit decoding.
//
// A row is a run of *records*. Each has the 64 bytes of codes of two MMAs, and then a word of
// scales for each MMA, padded to 16 bytes. So one kind of copy gathers both, and records that lie
// side by side in shared memory meet no bank conflict.
#pragma once

#include "format/block_scaled.h"
#include "pack/packed.h"

namespace anyfp4::core {

constexpr int kRecordCodeBytes = 64;
constexpr int kRecordBytes = kRecordCodeBytes + 16;

constexpr int record_columns(InputFormat format) { return kRecordCodeBytes * 8 / bits_of(format); }

constexpr int64_t record_row_bytes(InputFormat format, int64_t columns) {
  return ceil_div(columns, record_columns(format)) * kRecordBytes;
}

// Which of a chunk's columns takes each of its 32 places:
//   MXFP4  A word of the weights is a register as it is.
//   MXFP8  Masking widens a word's even nibbles into one register, and its odd ones into another.
//   NVFP4  A word's even bytes are of one block and its odd ones of the next, but a register must
//          be of one. So it takes half of two words.
constexpr int record_column(InputFormat format, int place) {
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

// Where a block comes among a record's. A lane's two words of NVFP4 give it registers in both
// halves of an MMA, so there the second and third of every four blocks change places.
constexpr int place_of_block(InputFormat format, int block) {
  return format == InputFormat::kNvfp4 ? (block & 4) + block % 2 * 2 + block / 2 % 2 : block;
}

constexpr int record_scale_offset(InputFormat format, int place) {
  const int to_an_mma = record_columns(format) / 2 / block_of(format);
  return kRecordCodeBytes + place / to_an_mma * 4 + place % to_an_mma;
}

// The MMA takes NVFP4's scales in E4M3, which has no 480. Halved, the E5M3 ones are normal numbers
// there if their rows' span is at most this.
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
