// A model of kernels on mma.sync whose blocks each take one tile.
#pragma once

#include "plan/device.h"
#include "plan/plan.h"
#include "plan/schedule.h"

namespace anyfp4::core::portable {

double estimate_decode_us(const Launch& launch, const WeightShape& shape, const Load& load,
                          const Device& device);
double estimate_prefill_us(const Launch& launch, const WeightShape& shape, const Load& load,
                           const Device& device);

// The launch, with shared memory beyond its need if that spreads its blocks evenly over the SMs.
Launch spread_evenly(Launch launch, const WeightShape& shape, const Load& load,
                     const Device& device);

// Otherwise the blocks search the ids, or each slot is a tile.
inline bool needs_sort(const Problem& problem) {
  return problem.is_moe() && problem.tokens > 1 && problem.slots() > kMostSearchedSlots;
}

}  // namespace anyfp4::core::portable
