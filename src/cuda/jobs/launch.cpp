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
constexpr int kQuantizedWavesOfLead = 4;  // of quantizing jobs over down jobs
// A longer lead gives what a quantizing job reads more time to leave L2. That measures slower in
// FP8, and in records bytes always matter more than a wait. So these leads are only so many steps
// of each block, and the length of any up job that is waited for.
constexpr int kStepsOfLead = 20;
constexpr int kFp8StepsOfLead = 10;
constexpr int kStagesToAJob = 6;  // of quantizing

// Over all strips of all SMs, about what memory gives before the first loads.
constexpr int64_t kHeadBytes = 4608;
constexpr int kMostSlotsToSearch = 4096;  // With more, nearly every expert has a token.

int experts_of(const GemmStep& step) { return std::max(step.routing.experts, 1); }

// If routing is uniform.
int usual_group(const Design& design, const GemmStep& step) {
  return tiles_in_group(design.kernel, step.schedule.tile_count, experts_of(step));
}

// After a short sort the ids may be newer than the launch; see JobsLauncher::run().
FirstTiles first_tiles_of(const GemmStep& step) {
  if (is_short_sort(step.schedule.slots, step.routing.experts)) return FirstTiles::kFromSort;
  return step.schedule.slots <= kMostSlotsToSearch ? FirstTiles::kOneToABusyExpert
                                                   : FirstTiles::kOneToAnExpert;
}

// For pieces of 16 bytes.
bool has_aligned_rows(const void* out, int64_t stride) {
  return reinterpret_cast<uintptr_t>(out) % 16 == 0 && stride % 8 == 0;
}

void describe(JobGemm& gemm, const Design& design, const Launch& launch, const GemmStep& step,
              Dtype dtype) {
  const auto row_blocks = ceil_div(step.rows(), launch.rows());
  const int bands = ceil_div(step.rows(), design.band_slabs() * kSlabRows);
  const int most = launch.rows() / (design.band_slabs() * kSlabRows);
  const int narrow = design.even_blocks ? bands / row_blocks : bands - (row_blocks - 1) * most;
  const int more = design.even_blocks || narrow == most ? 1 : most - narrow;
  gemm = {.step = step,
          .wide_blocks = static_cast<uint32_t>((bands - narrow * row_blocks) / more),
          .bands = narrow,
          .more_bands = more,
          .steps = ceil_div(step.inputs, design.step_columns()),
          .dtype = dtype};
  const int columns = design.stage_steps * design.step_columns();
  if (design.layout == Layout::kBlackwell) {
    return map_bands(gemm.weights, step.weights, experts_of(step), columns);
  }
  for (int wide = 0; wide <= (gemm.wide_blocks > 0 ? 1 : 0); ++wide) {
    map_weights(gemm.weights.at(wide), step.weights, experts_of(step),
                (narrow + wide * more) * kSlabRows, columns);
  }
}

// Quantized rows are padded to whole steps, and TMA pads the others.
void map_rows(CUtensorMap& map, const Design& design, const GemmStep& step) {
  const bool quantized = design.kernel.quantizes();
  map_tensor(map, step.x,
             {{quantized ? design.quantized_row_bytes(step.inputs) / 2 : step.inputs, 2,
               kInputRowBytes / 2},
              {step.schedule.slots, (quantized ? 1 : 2) * step.x_stride, kBoxTokens}},
             CU_TENSOR_MAP_SWIZZLE_128B);
}

Params params_of(const Design& design, const Launch& launch, std::span<const GemmStep> steps,
                 Dtype dtype) {
  const GemmStep& first = steps.front();
  // Where memory is quick and most experts have one tile, looking for groups costs more than it
  // saves.
  const bool groups = design.in_records() || usual_group(design, first) > 1;
  const int most = std::min(most_tiles_in_group(design.kernel), first.schedule.tile_count);
  Params params{.order = {.most_in_group = static_cast<uint32_t>(groups ? most : 1)},
                .k_parts = launch.k_blocks};
  for (size_t i = 0; i < steps.size(); ++i) {
    describe(params.gemms[i], design, launch, steps[i], dtype);
    params.order.parts[i * kDownGemm] = ceil_div(steps[i].rows(), launch.rows()) * launch.k_blocks;
  }
  if (const GemmStep& last = steps.back(); design.boxes_rows && last.stage == Stage::kExpertsDown) {
    map_rows(params.rows, design, last);
  }
  if (first.stage == Stage::kLinear) {
    params.ragged = !has_aligned_rows(first.out, first.out_stride) || first.outputs % 8 != 0;
    return params;
  }
  params.tickets = &first.schedule.tally->tickets[first.stage == Stage::kExpertsUp ? 0 : 1];
  if (first.stage == Stage::kExpertsUp && usual_group(design, first) == 1 &&
      design.layout == Layout::kTiled) {
    const int64_t strip_bytes = TiledLayout::tile_offset(first.weights.geometry, kStripRows, 0);
    params.head_bytes = std::min<int64_t>(strip_bytes, kHeadBytes);
    params.first_tiles = first_tiles_of(first);
  }
  return params;
}

// Makes the down GEMM read what quantizing jobs leave.
Intermediate intermediate_for(GemmStep& down, const Design& design, const Work& work,
                              const WorkspaceLayout& layout, bool atomic) {
  const auto row_bytes = static_cast<uint32_t>(bytes_to_quantize(design, down.inputs));
  // The rows' scales take a place that is free. An atomic sum has no partials, and without one only
  // a tile's up jobs read its slots.
  auto* scales = work.scratch<float>(atomic ? layout.partials : layout.slot_of_row);
  down.x_stride = design.in_records() ? design.quantized_row_bytes(down.inputs) : row_bytes;
  down.x_scales = scales;
  const float static_scale = work.down.static_scale(design.kernel.input);
  return {.rows = work.scratch(design.in_records() ? layout.block_scales : layout.hidden),
          .row_bytes = row_bytes,
          .stage_rows = design.stage_bytes_to_quantize() / std::max(static_cast<int>(row_bytes), 1),
          .scales = scales,
          .static_scale = static_scale,
          .static_inverse = 1 / static_scale,
          .scaling = {design.kernel.input, static_scale},
          .records = work.scratch(layout.hidden),
          .record_count = static_cast<uint32_t>(ceil_div(down.inputs, design.step_columns()))};
}

std::array<uint32_t, 2> lags_of(const Params& params, const Design& design, uint32_t group,
                                uint32_t blocks) {
  const JobOrder& order = params.order;
  // So many tiles are taken while each block does this much work.
  const auto lag = [&](uint32_t work, uint32_t of_a_tile) {
    return std::max(group + ceil_div(work * blocks, of_a_tile), order.most_in_group);
  };
  const uint32_t up_steps = params.gemms[0].steps;
  const uint32_t steps =
      order.parts[kFirstGemm] * up_steps + order.parts[kDownGemm] * params.gemms[1].steps;
  if (!design.in_records()) {
    if (!design.scales_rows()) return {0, lag(kWavesOfLead, order.jobs(1))};
    return {lag(up_steps + kFp8StepsOfLead, steps), lag(kQuantizedWavesOfLead, order.jobs(1))};
  }
  const uint32_t after_up = lag(up_steps + kStepsOfLead, steps);
  if (!design.scales_rows()) return {0, after_up};
  return {after_up, lag(kStepsOfLead, steps)};
}

Params params_of_both(const Sequence& steps, const Design& design, const Work& work,
                      const Plan& plan, const Intermediate& intermediate, bool atomic) {
  Params params =
      params_of(design, plan.first, std::array{steps.first, steps.down}, work.problem.dtype);
  params.intermediate = intermediate;
  JobOrder& order = params.order;
  if (design.scales_rows()) {
    const double stages = plan.load.slots / plan.load.tiles / intermediate.stage_rows;
    order.parts[kQuantizing] = static_cast<uint32_t>(std::ceil(stages / kStagesToAJob));
  }
  const uint32_t group = usual_group(design, steps.first);
  const Device& device = work.backend->device();
  order.lags = lags_of(params, design, group, device.sm_count);
  if (atomic) order.pass_parts = parts_to_a_pass(design, work.problem, device);
  // Where weights stay in L2 too, they push most of the intermediate out before it is spent. Beside
  // FP4 MMAs memory is so slow that any line is worth the try.
  params.discards = order.pass_parts == 0 && (group == 1 || design.in_records());
  // Only lines that will be discarded may outstay the weights, and L2 has no room to keep both them
  // and an atomic sum's output.
  params.intermediate.cache_policy = params.discards && !atomic ? kEvictLast : kEvictNormally;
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
  // The reference allows such a plan the ordered sum too.
  const bool atomic = plan.arithmetic.atomic_sum && has_aligned_rows(work.out, work.out_stride);
  if (atomic) {
    steps.down.out = work.out;
    steps.down.out_stride = work.out_stride;
  }

  const Stream stream(*work.backend, work.queue);
  stream.bind_context();
  const auto launch = [&](Params&& params) {
    params.atomic_sum = {atomic, steps.sum.weighted, steps.sum.scale,
                         design.in_records() ? kEvictLast : kEvictNormally};
    const GemmStep& first = params.gemms[0].step;
    const int64_t jobs = int64_t{first.schedule.tile_count} * params.order.jobs(1);
    if (!problem.is_moe()) params.last_wave = LastWave::of(jobs, sm_count);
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

  // The passes that may come between the two don't wait for the sort, but the GEMM does.
  if (steps.sort) steps.sort->starts_next_early = !atomic && !kernel.quantizes();
  stream.start(steps);
  if (atomic) stream.clear(steps.sum);
  quantize(steps.first);
  if (problem.is_moe() && runs_in_one_launch(design, problem)) {
    const Intermediate intermediate =
        kernel.quantizes() ? intermediate_for(steps.down, design, work, layout, atomic)
                           : Intermediate{};
    launch(params_of_both(steps, design, work, plan, intermediate, atomic));
  } else {
    launch(params_of(design, plan.first, {&steps.first, 1}, problem.dtype));
    if (problem.is_moe()) {
      quantize(steps.down);
      launch(params_of(design, plan.first, {&steps.down, 1}, problem.dtype));
    }
  }
  if (problem.is_moe() ? !atomic : parts > 1) stream.sum(steps.sum);
}

}  // namespace anyfp4::core::jobs
