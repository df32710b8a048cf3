#include <span>

#include "cuda/stream.h"
#include "cuda/tensor_map.h"
#include "families/hopper_experts/params.h"

namespace anyfp4::core::hopper_experts {
namespace {

// What createpolicy gives for all of an access.
constexpr uint64_t kEvictNormally = 0x1000000000000000;
constexpr uint64_t kEvictFirst = 0x12F0000000000000;

// Enough that a job's inputs have been reported by the time that it is taken.
constexpr int kWavesOfLead = 6;

ExpertsGemm gemm_of(const Launch& launch, const GemmStep& step, Dtype dtype) {
  const int stage_columns = stage_steps(*launch.kernel) * step_columns(*launch.kernel);
  const auto row_blocks = ceil_div(step.rows(), launch.rows());
  const int all_warpgroups = ceil_div(step.rows(), kWarpgroupRows);
  ExpertsGemm gemm{.step = step,
                   .wide_blocks = static_cast<uint32_t>(all_warpgroups % row_blocks),
                   .warpgroups = all_warpgroups / row_blocks,
                   .steps = ceil_div(step.inputs, step_columns(*launch.kernel)),
                   .dtype = dtype};
  gemm.weights[0] = map_of_weights(step.weights, step.routing.experts,
                                   gemm.warpgroups * kWarpgroupRows, stage_columns);
  if (gemm.wide_blocks > 0) {
    gemm.weights[1] = map_of_weights(step.weights, step.routing.experts,
                                     (gemm.warpgroups + 1) * kWarpgroupRows, stage_columns);
  }
  return gemm;
}

Params params_of(const Launch& launch, std::span<const GemmStep> steps, Dtype dtype, int sm_count) {
  const GemmStep& first = steps.front();
  const int group =
      tiles_in_group(*launch.kernel, first.schedule.tile_count, first.routing.experts);
  Params params{
      .order = {.group = static_cast<uint32_t>(group)},
      .tickets = &first.schedule.tally->tickets[first.stage == Stage::kExpertsUp ? 0 : 1],
      // Weights that one tile reads once shouldn't push the rows between the steps out of L2.
      .cache_policy = group == 1 ? kEvictFirst : kEvictNormally};
  for (size_t i = 0; i < steps.size(); ++i) {
    params.gemms[i] = gemm_of(launch, steps[i], dtype);
    params.order.row_blocks[i] = ceil_div(steps[i].rows(), launch.rows());
  }
  if (steps.size() == 2) {
    params.order.lead = group + ceil_div(kWavesOfLead * sm_count, params.order.jobs(1));
  }
  return params;
}

const void* entry_for(const Kernel& kernel, const Packed& weights, Dtype dtype) {
  return (weights.geometry.block == 16 ? entry<16> : entry<32>)(kernel.row, dtype);
}

class HopperExpertsLauncher final : public Launcher {
 public:
  void prepare(const Kernel& kernel, const Packed& weights, Dtype dtype,
               const Backend& backend) const override {
    backend.load(entry_for(kernel, weights, dtype), kLargeSharedBytes);
    prepare_to_quantize(kernel, weights, dtype, backend);
  }

  void run(const Work& work, const Plan& plan) const override {
    const Kernel& kernel = plan.kernel();
    const Problem& problem = work.problem;
    const int sm_count = work.backend->device().sm_count;
    const WorkspaceLayout layout = usual_workspace(problem);
    Sequence steps(work, plan, layout, kernel.tokens, kTokenMultiple);
    if (steps.down.partials == Partials::kFp32) {
      steps.down.partials = steps.sum.form = Partials::kPairedFp32;
    }
    const Stream stream(*work.backend, work.queue);
    stream.bind_context();
    const auto multiply = [&](std::span<const GemmStep> gemms) {
      const Params params = params_of(plan.first, gemms, problem.dtype, sm_count);
      const int64_t jobs = int64_t{gemms[0].schedule.tile_count} * params.order.jobs(1);
      stream.launch(entry_for(kernel, gemms[0].weights, problem.dtype), params,
                    std::min<int64_t>(jobs, sm_count), dim3(32, plan.first.threads() / 32),
                    kLargeSharedBytes);
    };

    // FP8 must quantize between the GEMMs, and a launch decodes one format.
    if (kernel.quantizes() || problem.first.format != problem.down.format ||
        problem.first.block != problem.down.block) {
      return stream.run(steps, plan, [&](GemmStep gemm, const Launch& /*launch*/) {
        if (kernel.quantizes()) stream.quantize(quantize_for(gemm, kernel.input, work, layout));
        multiply({&gemm, 1});
      });
    }
    stream.start(steps);
    multiply(std::array{steps.first, steps.down});
    stream.sum(steps.sum);
  }
};

}  // namespace

const Launcher& launcher() {
  static const HopperExpertsLauncher instance;
  return instance;
}

}  // namespace anyfp4::core::hopper_experts
