// From 128 columns of a strip in shared memory to MMA operands, with a whole chunk to a lane.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/stages/dequantize.cuh"
#include "cuda/tiles.h"

namespace anyfp4::core {

// A step of a strip is two tiles. Lane t takes chunk t % 2 of tile t / 2.
constexpr int kStepStripBytes = 2 * kWeightTileBytes;

// A step of a row of x is 16 pieces of 8 columns, and lane t reads pieces 4 t to 4 t + 3. A gap of
// 16 bytes after each eight pieces gives the eight lanes of a read different banks.
constexpr uint32_t piece_offset(uint32_t piece) { return 16 * (piece + piece / 8); }
static_assert(piece_offset(16) == kDecodeRowBytes);

// One lane's share of one step of one strip.
template <typename L, int kBlock>
class LaneChunks {
  static constexpr bool kTiled = L::kLayout == Layout::kTiled;
  static constexpr int kBlocks = kChunkColumns / kBlock;

 public:
  // Where a lane's parts lie in the strip that starts at `shared`.
  struct Addresses {
    __device__ explicit Addresses(uint32_t shared) {
      const uint32_t g = threadIdx.x / 4;
      const uint32_t t = threadIdx.x % 4;
      const uint32_t tile = shared + t / 2 * kWeightTileBytes;
      codes = ptx::opaque(tile + TiledLayout::chunk_in_tile(g, t % 2));
      scales = ptx::opaque(tile + TiledLayout::kTileCodeBytes +
                           (kTiled ? (2 * g + t % 2) * 2 * kBlocks : 8 * g));
      selector = 0x5140 + 0x1111 * (t * kBlocks % 4);
    }

    uint32_t codes;
    uint32_t scales;
    uint32_t selector;  // picks this chunk's from two rows of four Blackwell scales
  };

  __device__ void read(const Addresses& lane, uint32_t offset) {
    codes_[0] = ptx::load_shared<uint4>(lane.codes + offset);
    codes_[1] = ptx::load_shared<uint4>(lane.codes + offset + TiledLayout::chunk_in_tile(8, 0));
    if constexpr (kTiled) {
      scales_ = ptx::load_shared<std::conditional_t<kBlock == 16, uint32_t, uint16_t>>(lane.scales +
                                                                                       offset);
    } else {
      const auto rows = ptx::load_shared<uint2>(lane.scales + offset);
      scales_ = __byte_perm(rows.x, rows.y, lane.selector);
    }
  }

  // The A operands for columns 8 piece to 8 piece + 7 of the chunk. In the tiled layout those are
  // spread over all four words; the compiler shares that work between the pieces.
  template <typename T>
  __device__ void decode(int piece, const ScaleDecoder<T, L>& decode_scales,
                         uint32_t (&a)[2][4]) const {
    uint32_t pairs[2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t words[4] = {codes_[half].x, codes_[half].y, codes_[half].z, codes_[half].w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t placed[4];
        place_codes<T>(kTiled ? words[i] : split_pairs(words[piece]), placed);
        pairs[half][i] = placed[kTiled ? piece : i % 2 * 2 + i / 2];
      }
    }
    const uint32_t scales = decode_scales(scales_, 8 * piece / kBlock);
    scale_operand<T>(a[0], &pairs[0][0], &pairs[1][0], scales);
    scale_operand<T>(a[1], &pairs[0][2], &pairs[1][2], scales);
  }

 private:
  uint4 codes_[2];
  uint32_t scales_;  // both rows' bytes for each block, side by side
};

}  // namespace anyfp4::core
