// A model of how long a portable GPU kernel takes, from shapes alone.
#pragma once

#include "plan/device.h"
#include "plan/kernels.h"
#include "plan/problem.h"

namespace anyfp4::core {

// What a problem's routing is expected to give, if it is uniform.
struct Load {
  int tile_tokens = 0;
  double slots = 0;
  double experts = 0;  // that have a token
  double tiles = 0;
};

Load expected_load(const Problem& problem, int tile_tokens);

double estimate_us(const Launch& launch, const WeightShape& shape, const Load& load,
                   const Device& device);

// Shared memory to ask for beyond need, so that the blocks spread evenly over the SMs.
int spare_shared_bytes(const Launch& launch, const WeightShape& shape, const Load& load,
                       const Device& device);

}  // namespace anyfp4::core
