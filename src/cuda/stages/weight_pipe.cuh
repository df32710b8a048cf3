// Copies a warp's strips to shared memory, kTiles tiles of 64 columns at a time, from either GPU
// layout. There they lie as [strip][tile], each in the form of a tile of the tiled layout, except
// that Blackwell's scales come as four of row g and then four of row g + 8.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/tiles.h"
#include "pack/packed.h"

namespace anyfp4::core {

// kOnce is for tiles of so few tokens that a layer seldom has two.
template <typename L, int kBlock, int kStrips, int kTiles, bool kOnce = true>
class WeightPipe {
  static constexpr bool kTiled = L::kLayout == Layout::kTiled;
  static constexpr uint32_t kLanes = 32 / kTiles;  // to a tile
  static constexpr uint32_t kScalesPerRow = 64 / kBlock;
  // Tiled scales move in pieces of 16 bytes; Blackwell's come four to a row.
  static constexpr uint32_t kScaleBytes = kTiled ? 16 : 4;
  static constexpr uint32_t kScalePieces = kTiled ? kScalesPerRow : kStripRows;
  static constexpr uint32_t kScaleCopies = ceil_div(kStrips * kScalePieces, kLanes);

 public:
  static constexpr uint32_t kStripBytes = kTiles * kWeightTileBytes;

  // A strip past the last one repeats it; nothing stores its sums.
  __device__ WeightPipe(const Packed& packed, int expert, uint32_t first_strip, uint32_t shared) {
    // What the compiler needs to know to turn the layout's divisions into shifts.
    const Geometry geometry{packed.geometry.rows, packed.geometry.columns, kBlock};
    __builtin_assume(geometry.rows > 0 && geometry.columns > 0);
    const auto row_of = [&](uint32_t strip, uint32_t row) {
      const int result = packed.stored_row<L>(
          min(first_strip + strip, geometry.rows / kStripRows - 1) * kStripRows + row % kStripRows);
      __builtin_assume(result >= 0);
      return result;
    };
    const uint8_t* weights = packed.expert_data(expert);
    const uint32_t lane = threadIdx.x % kLanes;
    own_tile_ = kTiles > 1 ? ptx::opaque(threadIdx.x / kLanes) : 0;
    last_tile_ = geometry.columns / 64 - 1;
    shared += threadIdx.x / kLanes % kTiles * kWeightTileBytes;

#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      codes_[s] = ptx::opaque(weights + L::chunk_offset(geometry, row_of(s, lane / 2), lane % 2));
    }
    codes_to_ = ptx::opaque(shared + TiledLayout::chunk_in_tile(lane / 2, lane % 2));
    const int64_t eight_rows = L::chunk_offset(geometry, packed.stored_row<L>(8), 0) -
                               L::chunk_offset(geometry, packed.stored_row<L>(0), 0);
    eight_rows_ = static_cast<int>(eight_rows / 16);
    if constexpr (!kTiled && kTiles > 1) eight_rows_ = ptx::opaque(eight_rows_);

    const uint32_t strip = lane / kScalePieces;
    const uint32_t piece = lane % kScalePieces;
#pragma unroll
    for (int i = 0; i < kScaleCopies; ++i) {
      const int row = row_of(strip + i * kLanes / kScalePieces, kTiled ? 0 : piece);
      scales_[i] =
          ptx::opaque(packed.block_scale<L>(geometry, expert, row, 0) + (kTiled ? 16 * piece : 0));
    }
    scales_to_ = ptx::opaque(shared + strip * kStripBytes + TiledLayout::kTileCodeBytes +
                             (kTiled ? 16 * piece : piece % 8 * 8 + piece / 8 * 4));
    copies_scales_ = ptx::opaque(uint32_t{strip < kStrips}) != 0;
  }

  // A tile past the end of K repeats the last one, and meets zeros in x.
  __device__ void copy(uint32_t offset, int first_tile, bool enabled = true) const {
    constexpr Geometry kAny{128, 256, kBlock};
    constexpr uint32_t kTileStep = L::chunk_offset(kAny, 0, 2) - L::chunk_offset(kAny, 0, 0);
    const uint32_t tile = min(first_tile + own_tile_, last_tile_);
    const uint32_t codes_to = kOnce ? ptx::whole_sum(codes_to_, offset) : codes_to_ + offset;
    const uint32_t scales_to = kOnce ? ptx::whole_sum(scales_to_, offset) : scales_to_ + offset;
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
#pragma unroll
      for (int half = 0; half < kTiles; ++half) {
        copy_piece<16>(codes_to + s * kStripBytes + TiledLayout::chunk_in_tile(8 * half, 0),
                       codes_[s] + uint64_t{tile} * kTileStep + int64_t{half * 16} * eight_rows_,
                       enabled);
      }
    }
    const uint64_t scale_step =
        kTiled ? uint64_t{tile} * kTileStep : uint64_t{tile * kScalesPerRow / 4} * 512;
#pragma unroll
    for (int i = 0; i < kScaleCopies; ++i) {
      copy_piece<kScaleBytes>(scales_to + i * kLanes / kScalePieces * kStripBytes,
                              scales_[i] + scale_step, enabled && copies_scales_);
    }
  }

  __device__ void move_by(const Packed& packed, int experts) {
    const int64_t code_bytes = experts * packed.expert_bytes;
    const int64_t scale_bytes = kTiled ? code_bytes : experts * packed.expert_scale_bytes;
#pragma unroll
    for (const uint8_t*& codes : codes_) codes = ptx::opaque(codes + code_bytes);
#pragma unroll
    for (const uint8_t*& scales : scales_) scales = ptx::opaque(scales + scale_bytes);
  }

 private:
  template <int kBytes>
  __device__ static void copy_piece(uint32_t to, const uint8_t* from, bool enabled) {
    if constexpr (kOnce && kBytes == 16) {
      ptx::copy_async_once(to, from, enabled);
    } else {
      ptx::copy_async<kBytes>(to, from, enabled);
    }
  }

  const uint8_t* codes_[kStrips];
  const uint8_t* scales_[kScaleCopies];
  int eight_rows_;  // in chunks
  uint32_t codes_to_;
  uint32_t scales_to_;
  bool copies_scales_;
  int own_tile_;
  int last_tile_;
};

}  // namespace anyfp4::core
