#include "cuda/jobs/launch.h"

#include <cmath>
#include <span>

#include "cuda/jobs/params.h"
#include "cuda/jobs/planning.h"
#include "cuda/stream.h"
#include "cuda/tensor_map.h"

namespace anyfp4::core::jobs {
namespace {

// Enough that a job's inputs have been reported by the time that it is taken.
constexpr int kWavesOfLead = 5;
constexpr int kQuantizedWavesOfLead = 4;  // twice over
constexpr int kStagesToAJob = 6;          // of quantizing

// Over all strips of all SMs, about what memory gives while the sort runs.
constexpr int64_t kHeadBytes = 4608;
constexpr int kMostSlotsToSearch = 4096;  // With more, nearly every expert has a token.

int experts_of(const GemmStep& step) { return std::max(step.routing.experts, 1); }

void describe(JobGemm& gemm, const Design& design, const Launch& launch, const GemmStep& step,
              Dtype dtype) {
  const auto row_blocks = ceil_div(step.rows(), launch.rows());
  const int bands = ceil_div(step.rows(), design.band_slabs() * kSlabRows);
  gemm = {.step = step,
          .wide_blocks = static_cast<uint32_t>(bands % row_blocks),
          .bands = bands / row_blocks,
          .steps = ceil_div(step.inputs, design.step_columns()),
          .dtype = dtype};
  const int columns = design.stage_steps * design.step_columns();
  if (design.layout == Layout::kBlackwell) {
    return map_bands(gemm.weights, step.weights, experts_of(step), columns);
  }
  for (int wide = 0; wide <= (gemm.wide_blocks > 0 ? 1 : 0); ++wide) {
    map_weights(gemm.weights.at(wide), step.weights, experts_of(step),
                (gemm.bands + wide) * kSlabRows, columns);
  }
}

Params params_of(const Design& design, const Launch& launch, std::span<const GemmStep> steps,
                 Dtype dtype) {
  const GemmStep& first = steps.front();
  const int group = tiles_in_group(design.kernel, first.schedule.tile_count, experts_of(first));
  Params params{.order = {.group = static_cast<uint32_t>(group)},
                .cache_policy = cache_policy_for(group),
                .k_parts = launch.k_blocks};
  for (size_t i = 0; i < steps.size(); ++i) {
    describe(params.gemms[i], design, launch, steps[i], dtype);
    params.order.parts[i * kDownGemm] = ceil_div(steps[i].rows(), launch.rows()) * launch.k_blocks;
  }
  if (first.stage == Stage::kLinear) {
    params.ragged = reinterpret_cast<uintptr_t>(first.out) % 16 != 0 || first.out_stride % 8 != 0 ||
                    first.outputs % 8 != 0;
    return params;
  }
  params.tickets = &first.schedule.tally->tickets[first.stage == Stage::kExpertsUp ? 0 : 1];
  if (first.stage == Stage::kExpertsUp && group == 1 && design.layout == Layout::kTiled) {
    const int64_t strip_bytes = TiledLayout::tile_offset(first.weights.geometry, kStripRows, 0);
    params.head_bytes = std::min<int64_t>(strip_bytes, kHeadBytes);
    params.finds_experts = first.schedule.slots <= kMostSlotsToSearch;
  }
  return params;
}

// Makes the down GEMM read what quantizing jobs leave.
Quantizing quantizing_for(GemmStep& down, const Design& design, const Work& work) {
  const int row_bytes = 2 * down.inputs;
  // Only a tile's up jobs read its slots, so their place is free for its scales.
  auto* scales = reinterpret_cast<float*>(down.schedule.slot_of_row);
  down.x_stride = row_bytes;
  down.x_scales = scales;
  const float static_scale = work.down.static_scale(design.kernel.input);
  return {.rows = static_cast<uint8_t*>(const_cast<void*>(down.x)),
          .row_bytes = static_cast<uint32_t>(row_bytes),
          .stage_rows = design.stage_bytes_to_quantize() / row_bytes,
          .scales = scales,
          .static_scale = static_scale,
          .static_inverse = 1 / static_scale};
}

Params params_of_both(Sequence& steps, const Design& design, const Work& work, const Plan& plan) {
  const bool quantizes = design.kernel.quantizes();
  const Quantizing quantizing = quantizes ? quantizing_for(steps.down, design, work) : Quantizing{};
  Params params =
      params_of(design, plan.first, std::array{steps.first, steps.down}, work.problem.dtype);
  params.quantizing = quantizing;
  JobOrder& order = params.order;
  if (quantizes) {
    const double stages = plan.load.slots / plan.load.tiles / quantizing.stage_rows;
    order.parts[kQuantizing] = static_cast<uint32_t>(std::ceil(stages / kStagesToAJob));
  }
  const auto lag = [&](int waves) {
    return order.group + ceil_div(waves * work.backend->device().sm_count, order.jobs(1));
  };
  order.lags = quantizes ? std::array{lag(kQuantizedWavesOfLead), lag(kQuantizedWavesOfLead)}
                         : std::array{0U, lag(kWavesOfLead)};
  // Where weights stay in L2 too, they push most of the intermediate out before it is spent. Beside
  // FP4 MMAs memory is so slow that any line is worth the try.
  params.discards = order.group == 1 || design.in_records();
  return params;
}

// Makes a linear GEMM leave a row for each token and part of K. To the sum these are a token's
// shared slots: each has a weight of one, and an id that is read but never used.
SumStep sum_of_parts(GemmStep& gemm, int parts, void* rows, Dtype dtype) {
  const SumStep sum{.routing = {.ids = gemm.weights.row_scales,
                                .experts = parts,
                                .top_k = parts,
                                .shared = parts},
                    .partials = rows,
                    .form = Partials::kPairedFp32,
                    .out = gemm.out,
                    .out_stride = gemm.out_stride,
                    .tokens = gemm.schedule.slots,
                    .columns = gemm.outputs,
                    .dtype = dtype};
  gemm.out = rows;
  gemm.out_stride = int64_t{parts} * gemm.outputs;
  return sum;
}

}  // namespace

void JobsLauncher::prepare(const Kernel& kernel, const Packed& weights, Dtype dtype,
                           const Backend& backend) const {
  const Design design = code_.design_of(kernel);
  backend.load(code_.entry(kernel.row, weights.geometry.block, dtype), design.shared_bytes);
  if (design.in_records()) {
    prepare_to_quantize(code_.quantize_entry(kernel.input, dtype), kernel.input, backend);
  } else {
    prepare_to_quantize(kernel, weights, dtype, backend);
  }
}

void JobsLauncher::run(const Work& work, const Plan& plan) const {
  const Kernel& kernel = plan.kernel();
  const Design design = code_.design_of(kernel);
  const Problem& problem = work.problem;
  const int sm_count = work.backend->device().sm_count;
  const WorkspaceLayout layout = workspace_of(design, plan, problem);
  Sequence steps(work, plan, layout, kernel.tokens, design.token_multiple);
  if (steps.down.partials == Partials::kFp32) {
    steps.down.partials = steps.sum.form = Partials::kPairedFp32;
  }
  const int parts = plan.first.k_blocks;
  if (parts > 1) {
    steps.sum = sum_of_parts(steps.first, parts, work.scratch(layout.partials), problem.dtype);
  }

  const Stream stream(*work.backend, work.queue);
  stream.bind_context();
  const auto launch = [&](const Params& params) {
    const GemmStep& first = params.gemms[0].step;
    const int64_t jobs = int64_t{first.schedule.tile_count} * params.order.jobs(1);
    stream.launch(code_.entry(kernel.row, first.weights.geometry.block, problem.dtype), params,
                  std::min<int64_t>(jobs, sm_count), dim3(32, plan.first.threads() / 32),
                  design.shared_bytes);
  };
  const auto quantize = [&](GemmStep& gemm) {
    if (!kernel.quantizes()) return;
    stream.quantize(
        quantize_for(gemm, kernel.input, work, layout),
        design.in_records() ? code_.quantize_entry(kernel.input, problem.dtype) : nullptr);
    gemm.x_stride = design.quantized_row_bytes(gemm.inputs);
  };

  if (problem.is_moe() && runs_in_one_launch(design, problem)) {
    stream.start(steps);
    quantize(steps.first);
    launch(params_of_both(steps, design, work, plan));
    return stream.sum(steps.sum);
  }
  stream.run(steps, plan, [&](GemmStep gemm, const Launch& /*launch*/) {
    quantize(gemm);
    launch(params_of(design, plan.first, {&gemm, 1}, problem.dtype));
  });
  if (parts > 1) stream.sum(steps.sum);
}

}  // namespace anyfp4::core::jobs
