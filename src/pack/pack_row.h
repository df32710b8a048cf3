// Packs one row of one matrix, on the host or the device. `lanes` workers share a row: each scans
// its blocks, they merge what they found, and each writes its chunks.
#pragma once

#include <algorithm>
#include <bit>
#include <climits>
#include <cmath>
#include <cstring>

#include "format/weight.h"
#include "pack/lean.h"
#include "pack/zero_block.h"

namespace anyfp4::core {

// Where a matrix, or some rows of it, lie among packed weights.
struct MatrixPlace {
  WeightShape shape;
  bool high_nibble_first = false;
  float global_scale = 1;

  Packed packed;
  int expert = 0;
  int first_row = 0;  // fused parts follow one another; with a gate, both count from 0
  bool gated = false;
  bool up = false;

  constexpr int packed_row(int row) const {
    return gated ? gated_row(first_row + row, up) : first_row + row;
  }

  // Also from that order.
  constexpr uint32_t in_source_order(uint32_t codes) const {
    return high_nibble_first ? (codes >> 4 & 0x0F0F0F0F) | (codes << 4 & 0xF0F0F0F0) : codes;
  }
};

struct PackJob {
  MatrixPlace place;
  ByteMatrix codes;
  ByteMatrix scales;
};

// What packing one matrix found.
struct PackReport {
  int scale_span = 0;
  int illegal_row = INT_MAX;  // the first with a NaN or negative scale
  Lean lean;                  // only where there are FP8 kernels
};

struct RowScan {
  // Exponent fields, of the blocks that aren't all zero: exporters give such blocks any scale.
  int lowest = 255;
  int highest = -1;
  bool illegal = false;
};

struct RowShift {
  int exponent = 0;  // moved from the block scales to the row scale
  int span = 0;
};

// Eight codes, the first in the lowest bits.
ANYFP4_HOST_DEVICE inline uint32_t source_word(const PackJob& job, int row, int word) {
  const uint8_t* first = &job.codes.at(row, int64_t{word} * 4);
  uint32_t codes = 0;
  if (job.codes.column_stride == 1) {
    memcpy(&codes, first, sizeof(codes));
  } else {
    for (int i = 0; i < 4; ++i) codes |= uint32_t{first[i * job.codes.column_stride]} << 8 * i;
  }
  return job.place.in_source_order(codes);
}

constexpr uint32_t kMagnitudeBits = 0x77777777;

template <int kWords>
constexpr bool are_zeros(const uint32_t* words) {
  uint32_t all = 0;
  for (int i = 0; i < kWords; ++i) all |= words[i];
  return (all & kMagnitudeBits) == 0;
}

ANYFP4_HOST_DEVICE inline bool block_is_zero(const PackJob& job, int row, int index) {
  const WeightShape& shape = job.place.shape;
  if (shape.format == Format::kNvfp4 && job.scales.at(row, index) == 0) return true;
  const int words = shape.block / 8;
  for (int word = words * index; word < words * (index + 1); ++word) {
    if ((source_word(job, row, word) & kMagnitudeBits) != 0) return false;
  }
  return true;
}

// Of a block that isn't zero, in E5M3 or E8M0.
ANYFP4_HOST_DEVICE inline uint32_t stored_scale(ScaleCode code, uint32_t byte, int shift) {
  if (code == ScaleCode::kE8M0) return byte - shift;
  const uint32_t normal =
      byte >= 8 ? byte + kE5M3OverE4M3
                : (std::bit_cast<uint32_t>(static_cast<float>(byte) * 0x1p-9F) >> 20) -
                      ((127 - kE5M3Bias) << 3);
  return normal - 8 * shift;
}

ANYFP4_HOST_DEVICE inline RowScan scan_row(const PackJob& job, int row, int lane, int lanes) {
  RowScan scan;
  const WeightShape& shape = job.place.shape;
  const ScaleCode code = job.place.packed.scale_code;
  const auto blocks = static_cast<int>(shape.columns / shape.block);
  for (int index = lane; index < blocks; index += lanes) {
    const int byte = job.scales.at(row, index);
    scan.illegal = scan.illegal || !is_legal_scale(shape.format, byte);
    if (code == ScaleCode::kE4M3 || block_is_zero(job, row, index)) continue;
    const int exponent =
        code == ScaleCode::kE8M0 ? byte : static_cast<int>(stored_scale(code, byte, 0) / 8);
    scan.lowest = std::min(scan.lowest, exponent);
    scan.highest = std::max(scan.highest, exponent);
  }
  return scan;
}

// As far as this lane's codes tell.
ANYFP4_HOST_DEVICE inline int excess_of_row(const PackJob& job, int row, int lane, int lanes) {
  int excess = 0;
  for (int word = lane; word < job.place.shape.columns / 8; word += lanes) {
    excess += excess_of(source_word(job, row, word));
  }
  return excess;
}

// E8M0 spans more than any 16-bit format, and code x E4M3 more than FP8, but one row seldom does.
// FP32 must hold the row's scale, also with sums_factor(), which an epilogue may fold into it.
ANYFP4_HOST_DEVICE inline RowShift shift_of(const MatrixPlace& place, const RowScan& scan) {
  const ScaleCode code = place.packed.scale_code;
  RowShift shift;
  if (scan.highest >= 0) shift = {scan.highest - top_exponent(code), scan.highest - scan.lowest};
  const float folded = ldexpf(place.global_scale, shift.exponent) * sums_factor(code);
  const bool exact = ldexpf(folded / sums_factor(code), -shift.exponent) == place.global_scale;
  return exact && shift.span <= 127 ? shift : RowShift{0, kUnboundedSpan};
}

// Returns the row's span, as far as this lane's blocks tell.
template <typename L, int kBlock>
ANYFP4_HOST_DEVICE int write_row(const PackJob& job, int row, RowShift shift, int lane, int lanes) {
  const MatrixPlace& place = job.place;
  const Packed& packed = place.packed;
  const ScaleCode code = packed.scale_code;
  const Geometry geometry{packed.geometry.rows, packed.geometry.columns, kBlock};
  const int packed_row = place.packed_row(row);
  uint8_t* base = packed.expert_data(place.expert);
  constexpr int kBlocks = kChunkColumns / kBlock;
  constexpr int kWords = kBlock / 8;

  int span = shift.span;
  for (int chunk = lane; chunk < geometry.columns / kChunkColumns; chunk += lanes) {
    Chunk codes{};
    for (int part = 0; part < kBlocks; ++part) {
      const int index = chunk * kBlocks + part;
      // Padding gets a scale that every kernel decodes to a finite number.
      uint32_t scale = code == ScaleCode::kE8M0 ? 127 : 0;
      if (index < place.shape.columns / kBlock) {
        for (int i = 0; i < kWords; ++i) {
          codes[part * kWords + i] = source_word(job, row, index * kWords + i);
        }
        scale = job.scales.at(row, index);
        const bool zeros = are_zeros<kWords>(&codes[part * kWords]);
        if (code == ScaleCode::kE8M0) {
          scale = zeros ? ZeroBlock::hide(scale, codes) : stored_scale(code, scale, shift.exponent);
          if (zeros) span = std::max(span, ZeroBlock::span_of(scale));
        } else if (code == ScaleCode::kE5M3) {
          // Beside zeros the byte stays as it is, since every E4M3 byte is a finite E5M3 one.
          scale = scale == 0 ? kE5M3Zero
                  : zeros    ? scale
                             : stored_scale(code, scale, shift.exponent);
        }
      }
      base[L::scale_offset(geometry, packed_row, index)] = static_cast<uint8_t>(scale);
    }
    L::store(base, geometry, packed_row, chunk, codes);
  }
  if (lane == 0) {
    packed.row_scales[packed.row_index(place.expert, packed_row)] =
        ldexpf(place.global_scale, shift.exponent);
  }
  return span;
}

}  // namespace anyfp4::core
