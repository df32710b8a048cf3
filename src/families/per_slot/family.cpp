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
Launch arrange_up(const Kernel& kernel, const Problem& problem, const Device& device) {
  const int64_t steps = ceil_div(problem.first.columns, kDecodeStepColumns);
  const int64_t share =
      ceil_div(problem.slots() * problem.first.rows / kStripRows, device.sm_count);
  if (share > kMostWarps) {
    return {&kernel, 4, warps_for(steps, std::min<int64_t>(steps / (4 * kLeastUpSteps), 8))};
  }
  const int64_t most = std::min(kMostWarps / share, steps / kLeastUpSteps);
  return {&kernel, static_cast<int>(share), warps_for(steps, most)};
}

Launch arrange_down(const Kernel& kernel, const Problem& problem, const Device& device) {
  Launch launch{&kernel, static_cast<int>(problem.top_k)};
  int64_t steps = ceil_div(problem.down.columns, kDecodeStepColumns);
  int64_t blocks = problem.tokens * problem.down.rows / kStripRows;
  while (device.has_clusters() && 2 * blocks <= device.sm_count && steps >= 2 * kLeastUpSteps &&
         launch.k_blocks < kMostClusterBlocks) {
    launch.k_blocks *= 2;
    blocks *= 2;
    steps = ceil_div(steps, 2);
  }
  const int64_t room = kMostWarps / (ceil_div(blocks, device.sm_count) * problem.top_k);
  launch.k_warps = warps_for(steps, std::min(room, steps / kLeastDownSteps));
  return launch;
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
    Plan plan{arrange_up(kernel, problem, device), arrange_down(kernel, problem, device),
              expected_load(problem, kernel)};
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
