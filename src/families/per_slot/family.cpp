#include "plan/family.h"

#include "families/per_slot/kernels.h"
#include "plan/cost.h"
#include "plan/workspace.h"

namespace anyfp4::core::per_slot {
namespace {

// It reads an expert once for each token that chose it.
constexpr int kMostTokens = 16;

// Fewer steps than this leave a warp with more to do at its start and its end than between them.
constexpr int64_t kLeastUpSteps = 4;
constexpr int64_t kLeastDownSteps = 2;

// The fewest warps that leave each as few steps as `most` warps would.
int warps_for(int64_t steps, int64_t most) {
  return static_cast<int>(ceil_div(steps, ceil_div(steps, std::max<int64_t>(most, 1))));
}

// With dependent launch, small blocks crowd onto the SMs that come free first, which costs up to a
// third on an H100. So where an SM's share is one wave of warps, it gets them as one block.
Launch arrange_up(const Kernel& kernel, const Problem& problem, const Device& device,
                  int most_warps) {
  const int64_t steps = ceil_div(problem.first.columns, kDecodeStepColumns);
  const int64_t share =
      ceil_div(problem.slots() * problem.first.rows / kStripRows, device.sm_count);
  if (share > kMostWarps) {
    return {&kernel, 4, warps_for(steps, std::min<int64_t>(steps / (4 * kLeastUpSteps), 8))};
  }
  const int64_t most = std::min(most_warps / share, steps / kLeastUpSteps);
  return {&kernel, static_cast<int>(share), warps_for(steps, most)};
}

Launch arrange_down(const Kernel& kernel, const Problem& problem, const Device& device,
                    int most_warps) {
  Launch launch{&kernel, static_cast<int>(problem.top_k)};
  int64_t steps = ceil_div(problem.down.columns, kDecodeStepColumns);
  int64_t blocks = problem.tokens * problem.down.rows / kStripRows;
  while (device.has_clusters() && 2 * blocks <= device.sm_count && steps >= 2 * kLeastUpSteps &&
         launch.k_blocks < kMostClusterBlocks) {
    launch.k_blocks *= 2;
    blocks *= 2;
    steps = ceil_div(steps, 2);
  }
  const int64_t room = most_warps / (ceil_div(blocks, device.sm_count) * problem.top_k);
  launch.k_warps = warps_for(steps, std::min(room, steps / kLeastDownSteps));
  return launch;
}

// With half of an SM each, either launch sets itself up under the one before. That pays only while
// so few warps have little to do.
int most_warps_for(const Kernel& kernel, const Problem& problem, const Device& device) {
  constexpr int kHalf = kMostWarps / 2;
  constexpr int kMostSteps = 8;
  const auto suits = [&](const Launch& launch, int64_t blocks, int64_t columns) {
    return launch.threads() <= 32 * kHalf && blocks <= device.sm_count &&
           columns <= int64_t{kMostSteps} * kDecodeStepColumns * launch.k_warps * launch.k_blocks;
  };
  const Launch up = arrange_up(kernel, problem, device, kHalf);
  const Launch down = arrange_down(kernel, problem, device, kHalf);
  const bool halves =
      device.capability >= 90 &&
      suits(up, ceil_div(problem.slots() * problem.first.rows, up.rows()), problem.first.columns) &&
      suits(down, problem.tokens * problem.down.rows / kStripRows * down.k_blocks,
            problem.down.columns);
  return halves ? kHalf : kMostWarps;
}

class PerSlotFamily final : public Family {
 public:
  std::vector<Kernel> kernels() const override { return {kKernel}; }
  Traits traits(const Kernel&) const override { return {.serves = Serves::kMoeOnly}; }
  Proof proof() const override { return Proof::kRan; }
  Arithmetic arithmetic(const Kernel&) const override { return {}; }

  const char* device_refusal(const Kernel&, const Device& device) const override {
    return shared_memory_refusal(shared_bytes(kMostWarps), device);
  }

  const char* refusal(const Kernel&, const Problem& problem) const override {
    if (problem.tokens > kMostTokens) return "it takes at most 16 tokens";
    return problem.top_k > kMostWarps ? "it takes a top-k of at most 32" : nullptr;
  }

  Plan arrange(const Kernel& kernel, const Problem& problem, const Device& device) const override {
    const int most_warps = most_warps_for(kernel, problem, device);
    Plan plan{arrange_up(kernel, problem, device, most_warps),
              arrange_down(kernel, problem, device, most_warps), expected_load(problem, kernel)};
    for (Launch* launch : {&plan.first, &plan.down}) {
      launch->shared_bytes = shared_bytes(launch->threads() / 32);
    }
    return plan;
  }

  double estimate_us(const Plan& plan, const Problem& problem,
                     const Device& device) const override {
    return 2 * launch_us() +
           plan.load.experts * static_cast<double>(problem.stored_bytes()) / device.bytes_per_us;
  }

  size_t workspace_bytes(const Problem& problem, const Device&) const override {
    return WorkspaceLayout(problem, {}).bytes;
  }
};

}  // namespace

const Family& family() {
  static const PerSlotFamily instance;
  return instance;
}

}  // namespace anyfp4::core::per_slot
