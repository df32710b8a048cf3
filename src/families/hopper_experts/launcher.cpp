#include <cmath>
#include <span>

#include "cuda/stream.h"
#include "cuda/tensor_map.h"
#include "families/hopper_experts/launches.h"
#include "families/hopper_experts/params.h"

namespace anyfp4::core::hopper_experts {
namespace {

// Enough that a job's inputs have been reported by the time that it is taken.
constexpr int kWavesOfLead = 5;
constexpr int kFp8WavesOfLead = 4;  // twice over
constexpr int kStagesToAJob = 6;    // of quantizing

// Over all strips of all SMs, about what memory gives while the sort runs.
constexpr int64_t kHeadBytes = 4608;
constexpr int kMostSlotsToSearch = 4096;  // With more, nearly every expert has a token.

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

Params params_of(const Launch& launch, std::span<const GemmStep> steps, Dtype dtype) {
  const GemmStep& first = steps.front();
  const int group =
      tiles_in_group(*launch.kernel, first.schedule.tile_count, first.routing.experts);
  Params params{.order = {.group = static_cast<uint32_t>(group)},
                .tickets = &first.schedule.tally->tickets[first.stage == Stage::kExpertsUp ? 0 : 1],
                .cache_policy = cache_policy_for(group)};
  for (size_t i = 0; i < steps.size(); ++i) {
    params.gemms[i] = gemm_of(launch, steps[i], dtype);
    params.order.parts[i * kDownGemm] = ceil_div(steps[i].rows(), launch.rows());
  }
  if (first.stage == Stage::kExpertsUp && group == 1) {
    const int64_t strip_bytes = TiledLayout::tile_offset(first.weights.geometry, kStripRows, 0);
    params.head_bytes = std::min<int64_t>(strip_bytes, kHeadBytes);
    params.finds_experts = first.schedule.slots <= kMostSlotsToSearch;
  }
  return params;
}

// Makes the down GEMM read what quantizing jobs leave.
Quantizing quantizing_for(GemmStep& down, const Kernel& kernel, const Work& work) {
  const int row_bytes = 2 * down.inputs;
  // Only a tile's up jobs read its slots, so their place is free for its scales.
  auto* scales = reinterpret_cast<float*>(down.schedule.slot_of_row);
  down.x_stride = row_bytes;
  down.x_scales = scales;
  return {.rows = static_cast<uint8_t*>(const_cast<void*>(down.x)),
          .row_bytes = static_cast<uint32_t>(row_bytes),
          .stage_rows = stage_bytes_to_quantize(kernel) / row_bytes,
          .scales = scales,
          .static_scale = work.down.static_fp8_scale,
          .static_inverse = 1 / work.down.static_fp8_scale};
}

Params params_of_both(Sequence& steps, const Work& work, const Plan& plan) {
  const Kernel& kernel = plan.kernel();
  const Quantizing quantizing =
      kernel.is_fp8() ? quantizing_for(steps.down, kernel, work) : Quantizing{};
  Params params = params_of(plan.first, std::array{steps.first, steps.down}, work.problem.dtype);
  params.quantizing = quantizing;
  JobOrder& order = params.order;
  if (kernel.is_fp8()) {
    const double stages = plan.load.slots / plan.load.tiles / quantizing.stage_rows;
    order.parts[kQuantizing] = static_cast<uint32_t>(std::ceil(stages / kStagesToAJob));
  }
  const auto lag = [&](int waves) {
    return order.group + ceil_div(waves * work.backend->device().sm_count, order.jobs(1));
  };
  order.lags = kernel.is_fp8() ? std::array{lag(kFp8WavesOfLead), lag(kFp8WavesOfLead)}
                               : std::array{0U, lag(kWavesOfLead)};
  // Where weights stay in L2 too, they push most of the intermediate out before it is spent.
  params.discards = order.group == 1;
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
    const WorkspaceLayout layout = workspace_of(plan, problem);
    Sequence steps(work, plan, layout, kernel.tokens, token_multiple(kernel));
    if (steps.down.partials == Partials::kFp32) {
      steps.down.partials = steps.sum.form = Partials::kPairedFp32;
    }
    const Stream stream(*work.backend, work.queue);
    stream.bind_context();
    const auto launch = [&](const Params& params) {
      const GemmStep& first = params.gemms[0].step;
      const int64_t jobs = int64_t{first.schedule.tile_count} * params.order.jobs(1);
      stream.launch(entry_for(kernel, first.weights, problem.dtype), params,
                    std::min<int64_t>(jobs, sm_count), dim3(32, plan.first.threads() / 32),
                    kLargeSharedBytes);
    };
    const auto quantize = [&](GemmStep& gemm) {
      if (kernel.is_fp8()) stream.quantize(quantize_for(gemm, kernel.input, work, layout));
    };

    if (!runs_in_one_launch(kernel, problem)) {
      return stream.run(steps, plan, [&](GemmStep gemm, const Launch& /*launch*/) {
        quantize(gemm);
        launch(params_of(plan.first, {&gemm, 1}, problem.dtype));
      });
    }
    stream.start(steps);
    quantize(steps.first);
    launch(params_of_both(steps, work, plan));
    stream.sum(steps.sum);
  }
};

}  // namespace

const Launcher& launcher() {
  static const HopperExpertsLauncher instance;
  return instance;
}

}  // namespace anyfp4::core::hopper_experts
