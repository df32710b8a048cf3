// How a warp rounds its 32 chunks of a row to FP8. They reach the order of pack/fp8_order.h through
// shared memory.
#pragma once

#include "cuda/stages/row_chunks.cuh"
#include "pack/fp8_order.h"

namespace anyfp4::core {

class Fp8Groups {
 public:
  static constexpr int kColumns = 32 * kChunkColumns;

  // `shared` has kFp8GroupsBytes.
  __device__ explicit Fp8Groups(uint8_t* shared) : shared_(shared) {}

  template <int kBlock, typename T>
  __device__ void round(const ChunkOf<T>& chunk, float inverse) const {
    const uint32_t lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto value = [&](int byte) {
        return chunk[fp8_column(kBlock, i / 2, i % 2, byte)] * inverse;
      };
      *reinterpret_cast<uint32_t*>(group(lane / 4) + fp8_offset(lane % 4, i / 2, i % 2)) =
          ptx::round_to_fp8(value(0), value(1), value(2), value(3));
    }
  }

  // `first` is the warp's first column.
  __device__ void store(uint8_t* row, int first, int row_bytes) const {
    const uint32_t lane = threadIdx.x % 32;
    __syncwarp();
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      const int column = first + 16 * lane + half * kColumns / 2;
      if (column >= row_bytes) break;
      *reinterpret_cast<uint4*>(row + column) =
          *reinterpret_cast<const uint4*>(group(4 * half + lane / 8) + lane % 8 * 16);
    }
    __syncwarp();
  }

 private:
  __device__ uint8_t* group(uint32_t index) const {
    return shared_ + index * (kFp8GroupsBytes / 8);
  }

  uint8_t* const shared_;
};

}  // namespace anyfp4::core
