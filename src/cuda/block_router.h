// What a block needs to route one token; see stages/block_router.cuh.
#pragma once

#include "layer/router.h"

namespace anyfp4::core {

constexpr int kMostBlockExperts = 1024;

constexpr bool block_can_route(const RouteStep& step) {
  return step.experts <= kMostBlockExperts && step.top_k <= 32 && step.groups <= 32;
}

// Both lie in shared memory. The scratch is free again once the experts are chosen.
// NOLINTBEGIN(modernize-avoid-c-arrays)
struct RouterChoice {
  int ids[32];
  float z[kMostBlockExperts];
};

struct RouterScratch {
  alignas(16) uint32_t bucket_bests[32];
  uint64_t group_ranks[32];
  uint64_t candidates[kMostBlockExperts];
  float merits[kMostBlockExperts];
  int candidate_count;
};
// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace anyfp4::core
