// From a tile of weights in shared memory to MMA operands that meet x in its natural order.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/stages/dequantize.cuh"

namespace anyfp4::core {

// One lane's share of 16 rows x 64 columns.
template <typename L, int kBlock>
class LaneTile {
  static constexpr bool kTiled = L::kLayout == Layout::kTiled;

 public:
  // Where a lane's parts lie in the tile that starts at `shared`.
  struct Addresses {
    __device__ explicit Addresses(uint32_t shared) {
      const uint32_t lane = threadIdx.x;
      codes = ptx::opaque(shared + (kTiled ? TiledLayout::chunk_in_tile(lane % 16, lane / 16)
                                           : TiledLayout::chunk_in_tile(lane / 4, 0)));
      scales = ptx::opaque(shared + TiledLayout::kTileCodeBytes +
                           lane / 4 * (kTiled && kBlock == 32 ? 4 : 8));
    }

    uint32_t codes;
    uint32_t scales;
  };

  __device__ void read(const Addresses& lane, uint32_t offset, int tile) {
    if constexpr (kTiled) {
      ptx::load_matrices(words_, lane.codes + offset);
      scales_ = kBlock == 16 ? ptx::load_shared<uint2>(lane.scales + offset)
                             : uint2{ptx::load_shared<uint32_t>(lane.scales + offset)};
    } else {
      // Lane t needs byte t of each word of a chunk, in the order that split_pairs() undoes.
      const uint32_t byte_t = 0x40 + 0x11 * (threadIdx.x % 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto chunk = ptx::load_shared<uint4>((lane.codes ^ i / 2 * 16) + offset +
                                                   TiledLayout::chunk_in_tile(i % 2 * 8, 0));
        words_[i] = split_pairs(__byte_perm(__byte_perm(chunk.x, chunk.z, byte_t),
                                            __byte_perm(chunk.y, chunk.w, byte_t), 0x5410));
      }
      // Four scales of 32 cover two tiles.
      const auto rows = ptx::load_shared<uint2>(lane.scales + offset);
      scales_ = {__byte_perm(rows.x, rows.y, kBlock == 32 && tile % 2 == 1 ? 0x7362 : 0x5140),
                 __byte_perm(rows.x, rows.y, 0x7362)};
    }
  }

  // The A operand for columns 16 step to 16 step + 15.
  template <typename T>
  __device__ void decode(int step, const ScaleDecoder<T, L>& decode_scales,
                         uint32_t (&a)[4]) const {
    uint32_t upper[4];
    uint32_t lower[4];
    place_codes<T>(words_[step / 2 * 2], upper);
    place_codes<T>(words_[step / 2 * 2 + 1], lower);
    const int block = 16 * step / kBlock;
    scale_operand<T>(a, &upper[step % 2 * 2], &lower[step % 2 * 2],
                     decode_scales(block < 2 ? scales_.x : scales_.y, block % 2));
  }

 private:
  uint32_t words_[4];  // [chunk][row g, row g + 8], in the tiled layout's order
  uint2 scales_;       // both rows' bytes for each block, side by side
};

}  // namespace anyfp4::core
