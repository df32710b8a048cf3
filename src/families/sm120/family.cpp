#include "plan/family.h"

#include "families/portable/cost.h"
#include "families/sm120/kernels.h"
#include "families/sm120/workspace.h"
#include "families/sm120_tiled/kernels.h"
#include "plan/cost.h"

namespace anyfp4::core::sm120 {
namespace {

// These are the portable prefill kernel with nothing to decode, so they share its model.
class Sm120Family final : public Family {
 public:
  std::vector<Kernel> kernels() const override { return {kKernels.begin(), kKernels.end()}; }
  Traits traits(const Kernel&) const override {
    return {.only_layout = Layout::kBlackwell, .takes_adapter = true};
  }
  Proof proof() const override { return Proof::kEmulated; }
  Arithmetic arithmetic(const Kernel& kernel) const override { return {kernel.input}; }

  const char* device_refusal(const Kernel& kernel, const Device& device) const override {
    if (device.capability / 10 != 12) return "it is for sm_120 and sm_121";
    if (!device.has_family_image()) return "this build has no code for sm_120f";
    return shared_memory_refusal(shared_bytes(kernel), device);
  }

  const char* refusal(const Kernel& kernel, const Problem& problem) const override {
    return problem.in_halves && StageLayout(kernel).rows != 256
               ? "it copies the scales of 128 rows together, and up and gate rows are further apart"
               : nullptr;
  }

  // For a tiled layer, the widest tiled kernel with the same input.
  const char* substitute(const Kernel& kernel, const Problem& problem) const override {
    if (problem.layout != Layout::kTiled) return nullptr;
    const auto fit = [&](const Kernel& other) {
      return std::pair(other.input == kernel.input, other.strips);
    };
    return std::ranges::max_element(sm120_tiled::kKernels, {}, fit)->name;
  }

  Plan arrange(const Kernel& kernel, const Problem& problem, const Device& device) const override {
    const Launch launch{
        .kernel = &kernel, .row_warps = kernel.row_warps, .shared_bytes = shared_bytes(kernel)};
    return plan_each_gemm(problem, expected_load(problem, kernel), portable::needs_sort(problem),
                          [&](const WeightShape& shape, const Load& load) {
                            return portable::spread_evenly(launch, shape, load, device);
                          });
  }

  double estimate_us(const Plan& plan, const Problem& problem,
                     const Device& device) const override {
    return estimate_passes_us(plan, problem, device, portable::estimate_prefill_us);
  }

  size_t workspace_bytes(const Problem& problem, const Device& device) const override {
    const bool may_run = device.has_fp4() && problem.layout == Layout::kBlackwell &&
                         problem.precision != Precision::kA16;
    return may_run ? workspace_of(problem, false).bytes : 0;
  }

  size_t used_workspace_bytes(const Plan& plan, const Problem& problem,
                              const Device&) const override {
    return workspace_of(plan, problem).bytes;
  }
};

}  // namespace

const Family& family() {
  static const Sm120Family instance;
  return instance;
}

}  // namespace anyfp4::core::sm120
