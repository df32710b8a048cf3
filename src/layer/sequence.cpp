#include "layer/sequence.h"

#include "pack/fp8_order.h"

namespace anyfp4::core {
namespace {

GemmStep gemm_of(const Projection& projection, Stage stage) {
  return {{.weights = projection.packed,
           .outputs = static_cast<int>(projection.shape.rows),
           .inputs = static_cast<int>(projection.shape.columns)},
          stage};
}

}  // namespace

Sequence::Sequence(const Work& work, const Plan& plan, const WorkspaceLayout& layout,
                   int tile_tokens, int tile_multiple)
    : first(gemm_of(work.first, work.problem.is_moe() ? Stage::kExpertsUp : Stage::kLinear)),
      down(gemm_of(work.down, Stage::kExpertsDown)) {
  const Problem& problem = work.problem;
  const auto tokens = static_cast<int>(problem.tokens);
  first.x = work.x;
  first.x_stride = work.x_stride;
  first.schedule = {.slots = static_cast<int>(problem.slots()),
                    .tile_tokens = tile_tokens,
                    .tile_multiple = tile_multiple,
                    .tile_count = static_cast<int>(most_tiles(problem, tile_tokens, plan.sorts))};
  if (layout.copies_input) {
    input = {.x = work.x,
             .x_stride = work.x_stride,
             .scale = work.first.pre_quant_scale,
             .out = work.scratch(layout.input),
             .tokens = tokens,
             .columns = first.inputs,
             .dtype = problem.dtype};
    first.x = input->out;
    first.x_stride = first.inputs;
  }
  first.activates = problem.is_moe() || problem.activates;
  first.activation = work.moe.activation;
  if (!problem.is_moe()) {
    first.outputs = static_cast<int>(problem.outputs());
    first.out = work.out;
    first.out_stride = work.out_stride;
    return;
  }

  first.routing = work.routing;
  if (plan.sorts) {
    first.schedule.tiles = work.scratch<TokenTile>(layout.tiles);
    first.schedule.slot_of_row = work.scratch<int>(layout.slot_of_row);
    first.schedule.row_of_slot = work.scratch<int>(layout.row_of_slot);
    first.schedule.tally = work.scratch<Tally>(layout.tally);
    sort = {work.routing, first.schedule, work.scratch<int>(layout.counters)};
  }
  first.outputs = down.inputs;
  first.out = work.scratch(layout.hidden);
  first.out_stride = down.inputs;
  first.weights_on_input = work.moe.weights_on_input;
  first.out_scale = work.down.pre_quant_scale;
  first.adapter = work.adapter;

  down.x = first.out;
  down.x_stride = first.out_stride;
  down.out = work.scratch(layout.partials);
  down.out_stride = down.outputs;
  if (has_bf16_partials(plan.arithmetic, problem.dtype)) down.partials = Partials::kBf16;
  down.routing = work.routing;
  down.schedule = first.schedule;

  sum = {.routing = work.routing,
         .row_of_slot = first.schedule.row_of_slot,
         .partials = down.out,
         .form = down.partials,
         .weighted = !work.moe.weights_on_input,
         .scale = work.moe.routed_scale,
         .out = work.out,
         .out_stride = work.out_stride,
         .tokens = tokens,
         .columns = down.outputs,
         .dtype = problem.dtype};
}

QuantizeStep quantize_for(GemmStep& gemm, InputFormat format, const Work& work,
                          const WorkspaceLayout& layout) {
  const bool up = gemm.stage == Stage::kExpertsUp;
  const Projection& projection = gemm.stage == Stage::kExpertsDown ? work.down : work.first;
  const QuantizeStep step{.x = gemm.x,
                          .x_stride = gemm.x_stride,
                          .format = format,
                          .out = work.scratch(layout.quantized),
                          .scales = work.scratch<float>(layout.row_scales),
                          .block_scales = work.scratch(layout.block_scales),
                          .static_scale = projection.static_scale(format),
                          .rows = gemm.schedule.slots / (up ? gemm.routing.top_k : 1),
                          .tally = up ? nullptr : gemm.schedule.tally,
                          .columns = gemm.inputs,
                          .block = projection.shape.block,
                          .follows_sort = up && gemm.schedule.tally != nullptr,
                          .dtype = work.problem.dtype};
  gemm.x = step.out;
  gemm.x_stride = quantized_row_bytes(format, gemm.inputs);
  gemm.x_scales = step.scales;
  return step;
}

}  // namespace anyfp4::core
