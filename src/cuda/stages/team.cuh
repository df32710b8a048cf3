// The threads that finish a tile together: a block, or one of its warpgroups.
#pragma once

#include "plan/schedule.h"

namespace anyfp4::core {

struct Team {
  __device__ Team(int rows, int threads, uint8_t* shared, int header_bytes)
      : rows(rows),
        threads(threads),
        row_scales(reinterpret_cast<float*>(shared)),
        bias(row_scales + rows),
        slots(reinterpret_cast<int*>(bias + rows)),
        storage(shared + header_bytes) {}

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
