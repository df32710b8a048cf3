#include "plan/family.h"

#include "cuda/jobs/planning.h"
#include "families/hopper_experts/kernels.h"
#include "plan/cost.h"

namespace anyfp4::core::hopper_experts {
namespace {

// One warpgroup's step, in ns.
const Fitted k16BitDecodeNs("hopper_experts: k16BitDecodeNs", 36);
const Fitted kFp8DecodeNs("hopper_experts: kFp8DecodeNs", 90);
// MMAs hold up the other instructions.
const Fitted kDecodeNsPerToken("hopper_experts: kDecodeNsPerToken", 0.58);
const Fitted kMmaNsPerToken("hopper_experts: kMmaNsPerToken", 1.0);
// A block's step of x, whatever its rows. Fetching that draws power, and so lowers the clock.
const Fitted kInputNsPerToken("hopper_experts: kInputNsPerToken", 0.55);
// What the warpgroups leave unhidden, at each step and at the start of a job.
const Fitted kStepNs("hopper_experts: kStepNs", 60);
const Fitted kJobNs("hopper_experts: kJobNs", 500);

const Fitted kEpilogueNs("hopper_experts: kEpilogueNs", 122);  // of a warpgroup
const Fitted kEpilogueNsPerToken("hopper_experts: kEpilogueNsPerToken", 2.76);
const Fitted kLaunchUs("hopper_experts: kLaunchUs", 1.02);
const Fitted kTailJobs("hopper_experts: kTailJobs", 0.62);
const Fitted kShareOfMemoryRate("hopper_experts: kShareOfMemoryRate", 0.952);
// Where a stage has 64 columns.
const Fitted kShareInShortRuns("hopper_experts: kShareInShortRuns", 0.774);
// What quantizing the intermediate costs as jobs, against a pass of its own.
const Fitted kShareOfQuantizing("hopper_experts: kShareOfQuantizing", 0.5);

// As long as its MMAs and epilogues, or as its bytes.
double estimate_gemm_us(const Launch& launch, const WeightShape& shape, const Load& load,
                        const Device& device) {
  const Kernel& kernel = *launch.kernel;
  const double decode_ns = kernel.is_fp8() ? kFp8DecodeNs : k16BitDecodeNs;
  const jobs::Design design = design_of(kernel);
  const double width = mean_width(design, load);
  const double step_ns = overlapped(decode_ns + kDecodeNsPerToken * width, kMmaNsPerToken * width);
  const auto steps = static_cast<double>(ceil_div(shape.columns, step_columns(kernel)));
  const auto row_blocks = static_cast<double>(ceil_div(shape.rows, launch.rows()));
  const double warpgroups = static_cast<double>(ceil_div(shape.rows, kWarpgroupRows)) / row_blocks;
  const double warpgroup_ns = steps * step_ns + kEpilogueNs + kEpilogueNsPerToken * width;
  const double job_us =
      (warpgroups * warpgroup_ns + steps * (kStepNs + kInputNsPerToken * width) + kJobNs) / 1e3;
  const double jobs = row_blocks * load.tiles;
  const double busy_us = job_us * std::max(jobs / device.sm_count, 1.0);

  const double share =
      design.stage_steps * design.step_columns() > 64 ? kShareOfMemoryRate : kShareInShortRuns;
  const double memory_us =
      load.experts * static_cast<double>(shape.stored_bytes()) / (share * device.bytes_per_us);
  return kLaunchUs + kTailJobs * job_us + overlapped(busy_us, memory_us);
}

class HopperExpertsFamily final : public Family {
 public:
  std::vector<Kernel> kernels() const override { return {kKernels.begin(), kKernels.end()}; }

  Traits traits(const Kernel&) const override {
    return {.serves = Serves::kMoeOnly, .only_layout = Layout::kTiled, .sums_atomically = true};
  }

  Proof proof() const override { return Proof::kRan; }

  Arithmetic arithmetic(const Kernel& kernel) const override {
    return {.input = kernel.input, .rounds_partials = true};
  }

  const char* device_refusal(const Kernel&, const Device& device) const override {
    if (device.capability != 90) return "it is for sm_90";
    if (device.image != "sm_90") return "this build has no code for sm_90";
    return shared_memory_refusal(kLargeSharedBytes, device);
  }

  const char* refusal(const Kernel&, const Problem&) const override { return nullptr; }

  Plan arrange(const Kernel& kernel, const Problem& problem, const Device&) const override {
    const Launch launch{
        .kernel = &kernel, .row_warps = kernel.row_warps, .shared_bytes = kLargeSharedBytes};
    return {launch, launch, expected_load(problem, kernel.tokens), true};
  }

  double estimate_us(const Plan& plan, const Problem& problem,
                     const Device& device) const override {
    const Kernel& kernel = plan.kernel();
    return estimate_passes_us(plan, problem, device, estimate_gemm_us) +
           estimate_quantize_us(kernel, problem.first, plan.load, device) +
           estimate_quantize_us(kernel, problem.down, plan.load.of_down(), device) *
               (runs_in_one_launch(design_of(kernel), problem) ? kShareOfQuantizing : 1.0);
  }

  size_t workspace_bytes(const Problem& problem, const Device&) const override {
    return usual_workspace(problem).bytes;
  }

  size_t used_workspace_bytes(const Plan& plan, const Problem& problem,
                              const Device&) const override {
    return workspace_of(design_of(plan.kernel()), plan, problem).bytes;
  }
};

}  // namespace

const Family& family() {
  static const HopperExpertsFamily instance;
  return instance;
}

}  // namespace anyfp4::core::hopper_experts
