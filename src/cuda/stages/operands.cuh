// From a step of packed weights in shared memory to the A operands of its four MMAs.
#pragma once

#include "cuda/stages/lane_tile.cuh"
#include "pack/fp8_order.h"

namespace anyfp4::core {

// T is the MMA's input type. In shared memory a strip's tiles lie kTileBytes apart.
template <typename T, int kBlock, typename L = TiledLayout,
          int kTileBytes = TiledLayout::tile_bytes(kBlock)>
class Operands {
  using Tile = LaneTile<L, kBlock>;

 public:
  // `strip` is the warp's place in the first stage.
  __device__ Operands(uint32_t strip, uint32_t /*table*/, ScaleCode code)
      : addresses_(strip), decode_scales_(code) {}

  __device__ void read(uint32_t offset, int tile = 0) { tile_.read(addresses_, offset, tile); }
  __device__ void decode(int mma, uint32_t (&a)[4]) const { tile_.decode(mma, decode_scales_, a); }

 private:
  const typename Tile::Addresses addresses_;
  const ScaleDecoder<T, L> decode_scales_;
  Tile tile_;
};

// What sums of FP8 weights must be multiplied by. A row's largest weight is then at most 6 x 480 /
// 8 or 6 x 64, which is in FP8's top binade.
constexpr float fp8_sums_factor(ScaleCode code) { return code == ScaleCode::kE8M0 ? 0x1p-6F : 8; }

// A row of the table: the eight magnitudes of a block with this stored scale, in FP8. Their sign
// bits must be clear, and a scale of zero decodes to -0.
__device__ inline uint2 fp8_magnitudes(ScaleCode code, uint32_t byte) {
  const float s = fabsf(stored_scale_value(code, byte)) / fp8_sums_factor(code);
  return {ptx::round_to_fp8(0, 0.5F * s, s, 1.5F * s),
          ptx::round_to_fp8(2 * s, 3 * s, 4 * s, 6 * s)};
}

// A code's three magnitude bits select a byte of its block's row of the table, four codes to a
// prmt. Another prmt spreads their signs over bytes, and a multiply-add joins the two. That is 9
// instructions for 8 weights, or 10 for blocks of 16. The integer pipe would limit them, so up to
// four are of kinds that run elsewhere. See pack/fp8_order.h for which weights a lane has.
template <int kBlock, int kTileBytes>
class Operands<Fp8, kBlock, TiledLayout, kTileBytes> {
  static constexpr int kBlocks = kChunkColumns / kBlock;

 public:
  __device__ Operands(uint32_t strip, uint32_t table, ScaleCode /*code*/) : table_(table) {
    constexpr Geometry kTile{kStripRows, 64, kBlock};
    const int row = threadIdx.x / 4 % 8;
    const int chunk = threadIdx.x % 2;
    const uint32_t tile = strip + threadIdx.x / 2 % 2 * kTileBytes;
    codes_ = ptx::opaque(tile + TiledLayout::chunk_in_tile(row, chunk));
    scales_ = ptx::opaque(
        tile + static_cast<uint32_t>(TiledLayout::scale_offset(kTile, row, chunk * kBlocks)));
  }

  // Comes before read().
  __device__ void read_scales(uint32_t offset) {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      scale_bytes_[i] = ptx::load_shared<uint8_t>(scales_ + offset + i);
    }
  }

  __device__ void read(uint32_t offset, int /*tile*/ = 0) {
    read_magnitudes();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto v =
          ptx::load_shared<uint4>(codes_ + offset + TiledLayout::chunk_in_tile(8 * row, 0));
      words_[row] = {v.x, v.y, v.z, v.w};
    }
  }

  // The same in parts, where registers are short. A half has the codes of two MMAs.
  __device__ void read_magnitudes() {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      magnitudes_[i / 2][i % 2] = ptx::load_shared<uint2>(table_ + 8 * scale_bytes_[i]);
    }
  }

  __device__ void read_half(uint32_t offset, int half) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t chunk = codes_ + offset + TiledLayout::chunk_in_tile(8 * row, 0);
      const auto v = ptx::load_shared<uint2>(chunk + 8 * half);
      words_[row][2 * half] = v.x;
      words_[row][2 * half + 1] = v.y;
    }
  }

  __device__ void decode(int mma, uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i / 2;
      const uint32_t word = words_[i % 2][mma];
      const uint32_t indices = word & 0x77777777;
      const uint32_t selectors = kBlock == 16 ? __byte_perm(indices, 0, 0x3120) : indices;
      const uint32_t selector = half == 0 ? selectors : ptx::upper_half(selectors);
      const uint32_t magnitudes = ptx::pick_bytes(magnitudes_[half % kBlocks][i % 2], selector);
      // A negative weight's byte is 255. Modulo 2^32 the factor is 128 / 255, so that becomes 128.
      const uint32_t signs = ptx::pick_bytes({word << 4, word}, sign_selector(half));
      a[i] = signs * 0x7F7F7F80 + magnitudes;
    }
  }

 private:
  // An odd nibble's sign is already at the top of a byte, and an even one's is after the shift.
  static constexpr uint32_t sign_selector(int half) {
    uint32_t selector = 0;
    for (int byte = 0; byte < 4; ++byte) {
      const int nibble = fp8_nibble(kBlock, half, byte);
      selector |= (8 + nibble / 2 + nibble % 2 * 4) << 4 * byte;
    }
    return selector;
  }

  uint32_t table_;
  uint32_t codes_;
  uint32_t scales_;
  uint32_t scale_bytes_[2 * kBlocks];
  Chunk words_[2];  // rows g and g + 8
  uint2 magnitudes_[kBlocks][2];
};

}  // namespace anyfp4::core
