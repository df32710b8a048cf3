// The one kernel for CPUs. It computes in FP32, so it refuses nothing.

#include "plan/family.h"

#include <cmath>

#include "families/cpu/kernels.h"

namespace anyfp4::core::cpu {
namespace {

class CpuFamily final : public Family {
 public:
  std::vector<Kernel> kernels() const override { return {kKernel}; }
  Traits traits(const Kernel&) const override {
    return {.on_gpu = false, .last_resort = true, .batch_invariant = true, .takes_adapter = true};
  }
  Proof proof() const override { return Proof::kRan; }
  Arithmetic arithmetic(const Kernel&) const override { return {}; }
  const char* device_refusal(const Kernel&, const Device&) const override { return nullptr; }
  const char* refusal(const Kernel&, const Problem&) const override { return nullptr; }

  Plan arrange(const Kernel& kernel, const Problem& problem, const Device&) const override {
    const bool sorts = problem.is_moe() && problem.tokens > 1;
    return {{&kernel}, {&kernel}, expected_load(problem, kernel), sorts};
  }

  double estimate_us(const Plan&, const Problem&, const Device&) const override { return INFINITY; }

  size_t workspace_bytes(const Problem& problem, const Device&) const override {
    return workspace_of(problem).bytes;
  }
};

}  // namespace

const Family& family() {
  static const CpuFamily instance;
  return instance;
}

}  // namespace anyfp4::core::cpu
