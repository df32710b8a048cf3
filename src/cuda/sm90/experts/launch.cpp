#include "cuda/sm90/experts/launch.h"

#include "cuda/sm90/tensor_map.h"

namespace anyfp4::core {
namespace {

// What createpolicy gives for all of an access.
constexpr uint64_t kEvictNormally = 0x1000000000000000;
constexpr uint64_t kEvictFirst = 0x12F0000000000000;

// Enough that a job's inputs have been reported by the time that it is taken.
constexpr int kWavesOfLead = 6;

ExpertsGemm gemm_of(const Launch& launch, const GemmStep& step) {
  const int stage_columns = experts_stage_steps(*launch.kernel) * step_columns(*launch.kernel);
  const auto row_blocks = static_cast<int>(launch.row_blocks(step.rows()));
  const int all_warpgroups = ceil_div(step.rows(), kWarpgroupRows);
  ExpertsGemm gemm{.step = step,
                   .wide_blocks = static_cast<uint32_t>(all_warpgroups % row_blocks),
                   .warpgroups = all_warpgroups / row_blocks,
                   .steps = ceil_div(step.inputs, step_columns(*launch.kernel))};
  gemm.weights[0] = map_of_weights(step, gemm.warpgroups * kWarpgroupRows, stage_columns);
  if (gemm.wide_blocks > 0) {
    gemm.weights[1] = map_of_weights(step, (gemm.warpgroups + 1) * kWarpgroupRows, stage_columns);
  }
  return gemm;
}

}  // namespace

ExpertsParams experts_params(const Launch& launch, std::span<const GemmStep> steps, int group,
                             int sm_count) {
  const GemmStep& first = steps.front();
  ExpertsParams params{
      .order = {.group = static_cast<uint32_t>(group)},
      .tickets = &first.schedule.tally->tickets[first.stage == Stage::kExpertsUp ? 0 : 1],
      // Weights that one tile reads once shouldn't push the rows between the steps out of L2.
      .cache_policy = group == 1 ? kEvictFirst : kEvictNormally};
  for (size_t i = 0; i < steps.size(); ++i) {
    params.gemms[i] = gemm_of(launch, steps[i]);
    params.order.row_blocks[i] = launch.row_blocks(steps[i].rows());
  }
  if (steps.size() == 2) {
    params.order.lead = group + ceil_div(kWavesOfLead * sm_count, params.order.jobs(1));
  }
  return params;
}

}  // namespace anyfp4::core
