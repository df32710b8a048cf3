#include "cuda/jobs/untimed_family.h"

#include <cmath>

#include "cuda/jobs/order.h"
#include "cuda/jobs/planning.h"
#include "plan/cost.h"

namespace anyfp4::core::jobs {
namespace {

constexpr double kJobUs = 0.5;
constexpr double kEpilogueUsPerToken = 0.002;  // of each of a warp's strips
constexpr double kShareOfMemoryRate = 0.9;
constexpr double kL2BytesPerUsPerSm = 56e3;  // one sector a cycle

constexpr int kMostKParts = 8;
constexpr int kFewestStepsToAPart = 2;

double jobs_of(const Launch& launch, const WeightShape& shape, const Load& load) {
  return static_cast<double>(ceil_div(shape.rows, launch.rows()) * launch.k_blocks) * load.tiles;
}

// A piece of a job has all of its weights to load, so it saves less than its share.
double linear_waves(int64_t jobs, int blocks) {
  const double last = 0.25 + 0.75 / (1U << LastWave::of(jobs, blocks).halvings);
  return static_cast<double>(ceil_div(jobs, blocks) - 1) + last;
}

// The sum takes whole strips, and has no activation.
int most_k_parts(const Design& design, const Problem& problem) {
  if (problem.is_moe() || problem.activates || problem.first.rows % kStripRows != 0) return 1;
  const int64_t steps = ceil_div(problem.first.columns, design.step_columns());
  return static_cast<int>(std::clamp<int64_t>(steps / kFewestStepsToAPart, 1, kMostKParts));
}

}  // namespace

Traits UntimedFamily::traits(const Kernel& kernel) const {
  const Design own = design(kernel);
  return {.serves = own.serves_linear ? Serves::kAllLayers : Serves::kMoeOnly,
          .only_layout = own.layout,
          .sums_atomically = true};
}

Arithmetic UntimedFamily::arithmetic(const Kernel& kernel) const {
  return {.input = kernel.input, .rounds_partials = true};
}

// Records are made only within a launch of both GEMMs.
const char* UntimedFamily::refusal(const Kernel& kernel, const Problem& problem) const {
  const Design own = design(kernel);
  return own.in_records() &&
                 bytes_to_quantize(own, problem.down.columns) > own.stage_bytes_to_quantize()
             ? "the experts are too wide for a stage to hold the scales of a row"
             : nullptr;
}

// As long as its waves of jobs, or as its bytes.
double UntimedFamily::estimate_gemm_us(const Launch& launch, const WeightShape& shape,
                                       const Load& load, const Device& device) const {
  const Kernel& kernel = *launch.kernel;
  const Design own = design(kernel);
  const double jobs = jobs_of(launch, shape, load);
  const double sms = device.sm_count;
  const double width = std::min<double>(mean_width(own, load), kernel.tokens);
  const double columns = static_cast<double>(shape.columns) / launch.k_blocks;
  const double job_bytes =
      (own.strips() * own.strip_bytes(shape.block) + width * own.step_bytes()) * columns /
      own.step_columns();
  const double job_us =
      overlapped(2 * launch.rows() * width * columns * sms / flops_per_us(kernel, device),
                 job_bytes / kL2BytesPerUsPerSm) +
      kJobUs + kEpilogueUsPerToken * kernel.strips * width;
  // Tickets even out an MoE's last wave.
  const double waves =
      load.gathered ? std::max(jobs / sms, 1.0) : linear_waves(std::llround(jobs), device.sm_count);
  const double memory_us = load.experts * static_cast<double>(shape.stored_bytes()) /
                           (kShareOfMemoryRate * device.bytes_per_us);
  // The parts of K are written to L2, and read from there.
  const double part_bytes = 2 * 4 * launch.k_blocks * load.slots * static_cast<double>(shape.rows);
  const double sum_us =
      launch.k_blocks > 1 ? launch_us() + part_bytes / (kL2BytesPerUsPerSm * sms) : 0;
  return launch_us() + overlapped(waves * job_us, memory_us) + sum_us;
}

// K is split only while the layer stays within one wave.
Plan UntimedFamily::arrange(const Kernel& kernel, const Problem& problem,
                            const Device& device) const {
  const Design own = design(kernel);
  const Load load = expected_load(problem, kernel.tokens);
  const auto time_of = [&](const Launch& launch) {
    return estimate_gemm_us(launch, problem.first, load, device);
  };
  Launch best{.kernel = &kernel, .row_warps = kernel.row_warps, .shared_bytes = own.shared_bytes};
  for (Launch split = best; ++split.k_blocks <= most_k_parts(own, problem) &&
                            jobs_of(split, problem.first, load) <= device.sm_count;) {
    if (time_of(split) < time_of(best)) best = split;
  }
  return {best, best, load, problem.is_moe()};
}

double UntimedFamily::estimate_us(const Plan& plan, const Problem& problem,
                                  const Device& device) const {
  const Kernel& kernel = plan.kernel();
  const auto gemm_us = [this](const auto&... arguments) { return estimate_gemm_us(arguments...); };
  return estimate_passes_us(plan, problem, device, gemm_us) +
         estimate_quantize_us(kernel, problem.first, plan.load, device);
}

size_t UntimedFamily::workspace_bytes(const Problem& problem, const Device& device) const {
  size_t bytes = 0;
  for (const Kernel& kernel : kernels()) {
    const Design own = design(kernel);
    if (device_refusal(kernel, device) != nullptr || own.layout != problem.layout ||
        kernel.precision() > problem.precision || !(problem.is_moe() || own.serves_linear) ||
        (own.in_records() && weight_format(kernel.input) != problem.first.format)) {
      continue;
    }
    WorkspaceNeeds needs = needs_of(own, problem);
    if (const int parts = most_k_parts(own, problem); parts > 1) {
      const int64_t wave = int64_t{device.sm_count} * own.strips() * kStripRows * kernel.tokens;
      needs.parts_of_sums = std::min(parts * problem.tokens * problem.outputs(), wave);
    }
    bytes = std::max(bytes, WorkspaceLayout(problem, needs).bytes);
  }
  return bytes;
}

size_t UntimedFamily::used_workspace_bytes(const Plan& plan, const Problem& problem,
                                           const Device& /*device*/) const {
  return workspace_of(design(plan.kernel()), plan, problem).bytes;
}

}  // namespace anyfp4::core::jobs
