// Packs one row of one matrix, on the host or the device. `lanes` workers share a row: each scans
// its blocks, they merge what they found, and each writes its chunks.
#pragma once

#include <algorithm>
#include <bit>
#include <climits>
#include <cmath>
#include <cstring>

#include "format/weight.h"
#include "pack/packed.h"

namespace anyfp4::core {

struct PackJob {
  WeightShape shape;
  ByteMatrix codes;
  ByteMatrix scales;
  bool high_nibble_first = false;
  float global_scale = 1;

  Packed target;
  int expert = 0;
  int first_row = 0;  // fused parts follow one another
  bool gated = false;
  bool up = false;

  constexpr int target_row(int row) const { return gated ? gated_row(row, up) : first_row + row; }
};

// What packing one matrix found.
struct PackReport {
  int scale_span = 0;
  int illegal_row = INT_MAX;  // the first with a NaN or negative scale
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
  return job.high_nibble_first ? (codes >> 4 & 0x0F0F0F0F) | (codes << 4 & 0xF0F0F0F0) : codes;
}

ANYFP4_HOST_DEVICE inline bool block_is_zero(const PackJob& job, int row, int index) {
  if (job.shape.format == Format::kNvfp4 && job.scales.at(row, index) == 0) return true;
  const int words = job.shape.block / 8;
  for (int word = words * index; word < words * (index + 1); ++word) {
    if ((source_word(job, row, word) & 0x77777777) != 0) return false;
  }
  return true;
}

ANYFP4_HOST_DEVICE inline uint32_t stored_scale(ScaleCode code, uint32_t byte, RowShift shift) {
  if (code == ScaleCode::kE8M0) return byte - shift.exponent;
  if (code == ScaleCode::kE4M3) return byte;
  const uint32_t normal =
      byte >= 8 ? byte + ((22 - 7) << 3)
                : (std::bit_cast<uint32_t>(static_cast<float>(byte) * 0x1p-9F) - kE5M3ToFp32) >> 20;
  return normal - 8 * shift.exponent;
}

ANYFP4_HOST_DEVICE inline RowScan scan_row(const PackJob& job, int row, int lane, int lanes) {
  RowScan scan;
  const ScaleCode code = job.target.scale_code;
  const auto blocks = static_cast<int>(job.shape.columns / job.shape.block);
  for (int index = lane; index < blocks; index += lanes) {
    const int byte = job.scales.at(row, index);
    scan.illegal = scan.illegal || !is_legal_scale(job.shape.format, byte);
    if (code == ScaleCode::kE4M3 || block_is_zero(job, row, index)) continue;
    const int exponent =
        code == ScaleCode::kE8M0 ? byte : static_cast<int>(stored_scale(code, byte, {}) / 8);
    scan.lowest = std::min(scan.lowest, exponent);
    scan.highest = std::max(scan.highest, exponent);
  }
  return scan;
}

// E8M0 spans more than any 16-bit format, and code x E4M3 more than FP8, but one row seldom does.
ANYFP4_HOST_DEVICE inline RowShift shift_of(const PackJob& job, const RowScan& scan) {
  if (scan.highest < 0) return {};
  const RowShift shift{scan.highest - top_exponent(job.target.scale_code),
                       scan.highest - scan.lowest};
  const bool exact =
      ldexpf(ldexpf(job.global_scale, shift.exponent), -shift.exponent) == job.global_scale;
  return exact && shift.span <= 127 ? shift : RowShift{0, kUnboundedSpan};
}

template <typename L, int kBlock>
ANYFP4_HOST_DEVICE void write_row(const PackJob& job, int row, RowShift shift, int lane,
                                  int lanes) {
  const Packed& target = job.target;
  const Geometry geometry{target.geometry.rows, target.geometry.columns, kBlock};
  const int target_row = job.target_row(row);
  uint8_t* base = target.expert_data(job.expert);
  // Zero blocks and padding get a scale that every kernel decodes to a finite number.
  const uint32_t filler = target.scale_code == ScaleCode::kE8M0 ? 127 : 0;
  constexpr int kBlocks = kChunkColumns / kBlock;
  constexpr int kWords = kBlock / 8;

  for (int chunk = lane; chunk < geometry.columns / kChunkColumns; chunk += lanes) {
    Chunk codes{};
    for (int part = 0; part < kBlocks; ++part) {
      const int index = chunk * kBlocks + part;
      uint32_t scale = filler;
      if (index < job.shape.columns / kBlock && !block_is_zero(job, row, index)) {
        scale = stored_scale(target.scale_code, job.scales.at(row, index), shift);
        for (int i = 0; i < kWords; ++i) {
          codes[part * kWords + i] = source_word(job, row, index * kWords + i);
        }
      }
      base[L::scale_offset(geometry, target_row, index)] = static_cast<uint8_t>(scale);
    }
    L::store(base, geometry, target_row, chunk, codes);
  }
  if (lane == 0) {
    target.row_scales[target.row_index(job.expert, target_row)] =
        ldexpf(job.global_scale, shift.exponent);
  }
}

}  // namespace anyfp4::core
