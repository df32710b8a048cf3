#include "plan/family.h"

#include "cuda/jobs/planning.h"
#include "families/sm120_tiled/kernels.h"
#include "plan/cost.h"

namespace anyfp4::core::sm120_tiled {
namespace {

// These are guesses, since no such GPU has been timed. `anyfp4 tune` corrects the result.
constexpr double kShareOfPeak = 0.85;
constexpr double kShareWithOneStrip = 0.7;
constexpr double kJobUs = 0.5;
constexpr double kEpilogueUsPerToken = 0.002;  // of each of a warp's strips
constexpr double kShareOfMemoryRate = 0.9;
constexpr double kL2BytesPerUsPerSm = 56e3;  // one sector a cycle

constexpr int kMostKParts = 8;
constexpr int kFewestStepsToAPart = 2;

double jobs_of(const Launch& launch, const WeightShape& shape, const Load& load) {
  return static_cast<double>(ceil_div(shape.rows, launch.rows()) * launch.k_blocks) * load.tiles;
}

// As long as its waves of jobs, or as its bytes.
double estimate_gemm_us(const Launch& launch, const WeightShape& shape, const Load& load,
                        const Device& device) {
  const Kernel& kernel = *launch.kernel;
  const double jobs = jobs_of(launch, shape, load);
  const double sms = device.sm_count;
  const double width = std::min<double>(mean_width(design_of(kernel), load), kernel.tokens);
  const double columns = static_cast<double>(shape.columns) / launch.k_blocks;
  const double flops_per_us = device.flops_per_us_at(kernel.precision()) / sms *
                              (kernel.strips == 1 ? kShareWithOneStrip : kShareOfPeak);
  const double job_bytes = launch.rows() * columns * (0.5 + 1.0 / shape.block) +
                           width * columns * kRecordBytes / record_columns(kernel.input);
  const double job_us = overlapped(2 * launch.rows() * width * columns / flops_per_us,
                                   job_bytes / kL2BytesPerUsPerSm) +
                        kJobUs + kEpilogueUsPerToken * kernel.strips * width;
  // Tickets even out an MoE's last wave.
  const double waves = load.gathered ? std::max(jobs / sms, 1.0) : std::ceil(jobs / sms);
  const double memory_us = load.experts * static_cast<double>(shape.stored_bytes()) /
                           (kShareOfMemoryRate * device.bytes_per_us);
  // The parts of K are written to L2, and read from there.
  const double part_bytes = 2 * 4 * launch.k_blocks * load.slots * static_cast<double>(shape.rows);
  const double sum_us =
      launch.k_blocks > 1 ? launch_us() + part_bytes / (kL2BytesPerUsPerSm * sms) : 0;
  return launch_us() + overlapped(waves * job_us, memory_us) + sum_us;
}

// The sum takes whole strips, and has no activation.
bool can_split(const Problem& problem) {
  return !problem.is_moe() && !problem.activates && problem.first.rows % kStripRows == 0;
}

// Among those that keep the layer within one wave.
Launch best_split(Launch launch, const WeightShape& shape, const Load& load, const Device& device) {
  const int64_t steps = ceil_div(shape.columns, record_columns(launch.kernel->input));
  Launch best = launch;
  while (++launch.k_blocks <= std::min<int64_t>(kMostKParts, steps / kFewestStepsToAPart) &&
         jobs_of(launch, shape, load) <= device.sm_count) {
    if (estimate_gemm_us(launch, shape, load, device) < estimate_gemm_us(best, shape, load, device))
      best = launch;
  }
  return best;
}

class Sm120TiledFamily final : public Family {
 public:
  std::vector<Kernel> kernels() const override { return {kKernels.begin(), kKernels.end()}; }

  Traits traits(const Kernel&) const override {
    return {.only_layout = Layout::kTiled, .only_by_name = true};
  }

  Proof proof() const override { return Proof::kCompiled; }
  Arithmetic arithmetic(const Kernel& kernel) const override { return {kernel.input}; }

  const char* device_refusal(const Kernel&, const Device& device) const override {
    if (device.capability / 10 != 12) return "it is for sm_120 and sm_121";
    if (!device.has_family_image()) return "this build has no code for sm_120f";
    return shared_memory_refusal(kPortableSharedBytes, device);
  }

  const char* refusal(const Kernel& kernel, const Problem& problem) const override {
    return kernel.input == InputFormat::kNvfp4 && problem.scale_span > kWidestHalvedSpan
               ? "a row's scales lie more than 2^13 apart, which it can't give the MMA"
               : nullptr;
  }

  Plan arrange(const Kernel& kernel, const Problem& problem, const Device& device) const override {
    const Load load = expected_load(problem, kernel.tokens);
    Launch launch{
        .kernel = &kernel, .row_warps = kernel.row_warps, .shared_bytes = kPortableSharedBytes};
    if (can_split(problem)) launch = best_split(launch, problem.first, load, device);
    return {launch, launch, load, problem.is_moe()};
  }

  double estimate_us(const Plan& plan, const Problem& problem,
                     const Device& device) const override {
    const Kernel& kernel = plan.kernel();
    const bool quantizes_again =
        problem.is_moe() && !runs_in_one_launch(design_of(kernel), problem);
    return estimate_passes_us(plan, problem, device, estimate_gemm_us) +
           estimate_quantize_us(kernel, problem.first, plan.load, device) +
           (quantizes_again
                ? estimate_quantize_us(kernel, problem.down, plan.load.of_down(), device)
                : 0);
  }

  size_t workspace_bytes(const Problem& problem, const Device& device) const override {
    const Precision least =
        problem.first.format == Format::kNvfp4 ? Precision::kA4 : Precision::kA8;
    if (device.capability / 10 != 12 || problem.layout != Layout::kTiled ||
        problem.precision < least) {
      return 0;
    }
    constexpr Kernel kWidest = kKernels.back();
    const int64_t wave =
        int64_t{device.sm_count} * design_of(kWidest).strips() * kStripRows * kWidest.tokens;
    const int64_t sums = std::min(problem.tokens * problem.outputs(), wave);
    return WorkspaceLayout(
               problem,
               {.quantizes = true,
                .in_records = true,
                .parts_of_sums = can_split(problem) ? std::min(kMostKParts * sums, wave) : 0})
        .bytes;
  }

  size_t used_workspace_bytes(const Plan& plan, const Problem& problem,
                              const Device&) const override {
    return workspace_of(design_of(plan.kernel()), plan, problem).bytes;
  }
};

}  // namespace

const Family& family() {
  static const Sm120TiledFamily instance;
  return instance;
}

}  // namespace anyfp4::core::sm120_tiled
