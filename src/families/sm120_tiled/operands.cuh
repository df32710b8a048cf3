// From a step of a strip's tiles to the A operands of its two MMAs. pack/record_order.h says which
// weights a lane gets, and cuda/twin.h what the MMA expects of it.
#pragma once

#include "cuda/ptx/block_scaled.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"
#include "pack/record_order.h"

namespace anyfp4::core::sm120_tiled {

struct Operand {
  uint32_t codes[4];
  uint32_t scales;
};

template <InputFormat kInput>
class Operands {
  static constexpr bool kNvfp4 = kInput == InputFormat::kNvfp4;
  static constexpr int kTileBytes = TiledLayout::tile_bytes(block_of(kInput));

 public:
  // `strip` is the first one of the first stage.
  __device__ explicit Operands(uint32_t strip) {
    const int lane = threadIdx.x;
    const int in_tile = kNvfp4 ? TiledLayout::chunk_in_tile(lane / 4, lane / 2 % 2) + lane % 2 * 8
                               : TiledLayout::chunk_in_tile(lane % 16, lane / 16);
    codes_ = ptx::opaque(strip + in_tile);
    constexpr Geometry kTile{kStripRows, 64, block_of(kInput)};
    // A quad's second pair of lanes reads the second MMA's scales, so one register has both. With
    // FP4 each MMA has a tile.
    scales_ =
        ptx::opaque(strip + (kInput == InputFormat::kMxfp8 ? lane % 4 : lane / 2 % 2 * kTileBytes) +
                    static_cast<uint32_t>(TiledLayout::scale_offset(kTile, lane / 4, 0)));
    // Rows g and g + 8 have their scales in turn, and an odd lane gives the MMA the second's.
    picks_ = ptx::opaque((kNvfp4 ? 0x6240U : 0x4420U) + lane % 2 * 0x1111);
  }

  __device__ void read(uint32_t offset, Operand (&a)[2]) const {
    a[0].scales = a[1].scales = read_scales(offset);
    if constexpr (kInput == InputFormat::kMxfp8) {
      uint32_t both[4];
      read_codes(offset, both);
#pragma unroll
      for (int mma = 0; mma < 2; ++mma) {
        ptx::widen_codes(both[2 * mma], both[2 * mma + 1], a[mma].codes);
      }
    } else {
      read_codes(offset, a[0].codes);
      read_codes(offset + kTileBytes, a[1].codes);
    }
  }

 private:
  __device__ void read_codes(uint32_t offset, uint32_t (&codes)[4]) const {
    if constexpr (kNvfp4) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto words =
            ptx::load_shared<uint2>(codes_ + offset + TiledLayout::chunk_in_tile(8 * half, 0));
        codes[half] = ptx::pick_bytes(words, 0x6420);
        codes[half + 2] = ptx::pick_bytes(words, 0x7531);
      }
    } else {
      ptx::load_matrices(codes, codes_ + offset);
    }
  }

  __device__ uint32_t read_scales(uint32_t offset) const {
    if constexpr (kNvfp4) {
      const auto stored = ptx::load_shared<uint2>(scales_ + offset);
      return halved_scales(ptx::pick_bytes(stored, picks_),
                           ptx::pick_bytes(stored, picks_ | 0x8888));
    } else if constexpr (kInput == InputFormat::kMxfp8) {
      return ptx::load_shared<uint8_t>(scales_ + offset);
    } else {
      return ptx::pick_bytes({ptx::load_shared<uint32_t>(scales_ + offset), 0}, picks_);
    }
  }

  uint32_t codes_;
  uint32_t scales_;
  uint32_t picks_;
};

}  // namespace anyfp4::core::sm120_tiled
