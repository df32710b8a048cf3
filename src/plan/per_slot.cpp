#include "plan/per_slot.h"

namespace anyfp4::core {
namespace {

// Fewer steps than this leave a warp with more to do at its start and its end than between them.
constexpr int64_t kLeastUpSteps = 4;
constexpr int64_t kLeastDownSteps = 2;

// The fewest warps that leave each as few steps as `most` warps would.
int warps_for(int64_t steps, int64_t most) {
  return static_cast<int>(ceil_div(steps, ceil_div(steps, std::max<int64_t>(most, 1))));
}

}  // namespace

// With dependent launch, small blocks crowd onto the SMs that come free first, which costs up to a
// third on an H100. So where an SM's share is one wave of warps, it gets them as one block.
Launch arrange_per_slot_up(const Kernel& kernel, const Problem& problem, const Device& device) {
  const int64_t steps = ceil_div(problem.first.columns, kDecodeStepColumns);
  const int64_t share =
      ceil_div(problem.slots() * problem.first.rows / kStripRows, device.sm_count);
  if (share > kMostPerSlotWarps) {
    return {&kernel, 4, warps_for(steps, std::min<int64_t>(steps / (4 * kLeastUpSteps), 8))};
  }
  const int64_t most = std::min(kMostPerSlotWarps / share, steps / kLeastUpSteps);
  return {&kernel, static_cast<int>(share), warps_for(steps, most)};
}

Launch arrange_per_slot_down(const Kernel& kernel, const Problem& problem, const Device& device) {
  Launch launch{&kernel, static_cast<int>(problem.top_k)};
  int64_t steps = ceil_div(problem.down.columns, kDecodeStepColumns);
  int64_t blocks = problem.tokens * problem.down.rows / kStripRows;
  while (device.has_clusters() && 2 * blocks <= device.sm_count && steps >= 2 * kLeastUpSteps &&
         launch.k_blocks < kMostClusterBlocks) {
    launch.k_blocks *= 2;
    blocks *= 2;
    steps = ceil_div(steps, 2);
  }
  const int64_t room = kMostPerSlotWarps / (ceil_div(blocks, device.sm_count) * problem.top_k);
  launch.k_warps = warps_for(steps, std::min(room, steps / kLeastDownSteps));
  return launch;
}

}  // namespace anyfp4::core
