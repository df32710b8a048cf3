// Undoes pack_row.h, bit for bit, on the host or the device.
#pragma once

#include "pack/pack_row.h"

namespace anyfp4::core {

// Both arrays are contiguous.
struct UnpackJob {
  MatrixPlace place;
  uint8_t* codes = nullptr;
  uint8_t* scales = nullptr;
};

// Of a block that isn't zero. `shift` is the exponent that its row's scale took over.
ANYFP4_HOST_DEVICE inline uint32_t source_scale(ScaleCode code, uint32_t stored, int shift) {
  if (code == ScaleCode::kE8M0) return stored + shift;
  const uint32_t normal = stored + 8 * shift;
  if (normal >= kE5M3OverE4M3 + 8) return normal - kE5M3OverE4M3;
  return static_cast<uint32_t>(stored_scale_value(code, normal) * 0x1p9F);
}

template <typename L, int kBlock>
ANYFP4_HOST_DEVICE void read_row(const UnpackJob& job, int row, int lane, int lanes) {
  const MatrixPlace& place = job.place;
  const Packed& packed = place.packed;
  const ScaleCode code = packed.scale_code;
  const Geometry geometry{packed.geometry.rows, packed.geometry.columns, kBlock};
  const int packed_row = place.packed_row(row);
  const uint8_t* base = packed.expert_data(place.expert);
  const int shift = ilogbf(packed.row_scales[packed.row_index(place.expert, packed_row)]) -
                    ilogbf(place.global_scale);
  const auto blocks = static_cast<int>(place.shape.columns / kBlock);
  constexpr int kBlocks = kChunkColumns / kBlock;
  constexpr int kWords = kBlock / 8;

  for (int chunk = lane; chunk * kBlocks < blocks; chunk += lanes) {
    Chunk codes = L::load(base, geometry, packed_row, chunk);
    for (int part = 0; part < kBlocks && chunk * kBlocks + part < blocks; ++part) {
      const int index = chunk * kBlocks + part;
      uint32_t scale = base[L::scale_offset(geometry, packed_row, index)];
      const bool zeros = are_zeros<kWords>(&codes[part * kWords]);
      if (code == ScaleCode::kE8M0) {
        scale = zeros ? ZeroBlock::reveal(scale, codes) : source_scale(code, scale, shift);
      } else if (code == ScaleCode::kE5M3) {
        scale = scale == kE5M3Zero ? 0 : zeros ? scale : source_scale(code, scale, shift);
      }
      const int64_t at = int64_t{row} * blocks + index;
      job.scales[at] = static_cast<uint8_t>(scale);
      for (int i = 0; i < kWords; ++i) {
        const uint32_t word = place.in_source_order(codes[part * kWords + i]);
        memcpy(job.codes + (at * kWords + i) * 4, &word, sizeof(word));
      }
    }
  }
}

}  // namespace anyfp4::core
