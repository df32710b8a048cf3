// The threads that finish a tile together: a block of a portable kernel, or a Hopper warpgroup.
#pragma once

#include "layer/steps.h"

namespace anyfp4::core {

struct Team {
  __device__ Team(const GemmStep& gemm, int rows, int threads, uint8_t* shared, int header_bytes)
      : gemm(gemm),
        rows(rows),
        threads(threads),
        row_scales(reinterpret_cast<float*>(shared)),
        bias(row_scales + rows),
        slots(reinterpret_cast<int*>(bias + rows)),
        storage(shared + header_bytes) {}

  // Where the output for one of the tile's tokens goes.
  __device__ int row_of(int token) const {
    return gemm.searches() ? slots[token] : tile.first + token;
  }

  const GemmStep& gemm;
  const int rows;
  const int threads;
  int thread;
  int first_row;
  TokenTile tile;

  // Shared memory: a header that describes the tile's rows and tokens, and the rest.
  float* const row_scales;
  float* const bias;
  int* const slots;  // only where a block searches for them
  uint8_t* const storage;
};

}  // namespace anyfp4::core
