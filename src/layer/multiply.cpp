#include "layer/multiply.h"

namespace anyfp4::core {

bool takes_grouped_sums(const void* out, int64_t stride, int64_t outputs, Dtype dtype) {
  return dtype == Dtype::kBf16 && reinterpret_cast<uintptr_t>(out) % 16 == 0 && stride % 8 == 0 &&
         outputs % 8 == 0;
}

void Multiplier::operator()(GemmStep gemm, const Projection& projection,
                            const Launch& launch) const {
  const Kernel& kernel = *launch.kernel;
  if (!kernel.quantizes()) return backend.run(gemm, launch, queue);

  const bool up = gemm.stage == Stage::kExpertsUp;
  const QuantizeStep quantize{
      .x = gemm.x,
      .x_stride = gemm.x_stride,
      .format = kernel.input,
      .out = workspace + layout.quantized,
      .scales = reinterpret_cast<float*>(workspace + layout.row_scales),
      .block_scales = workspace + layout.block_scales,
      .static_scale = kernel.is_fp8() ? projection.static_fp8_scale : projection.static_fp4_scale,
      .rows = gemm.schedule.slots / (up ? gemm.routing.top_k : 1),
      .tally = up ? nullptr : gemm.schedule.tally,
      .columns = gemm.inputs,
      .block = projection.shape.block,
      .follows_sort = up && gemm.schedule.tally != nullptr,
      .dtype = gemm.dtype};
  gemm.x = quantize.out;
  gemm.x_stride = quantized_row_bytes(kernel.input, gemm.inputs);
  gemm.x_scales = quantize.scales;
  gemm.x_block_scales = quantize.block_scales;
  if (kernel.family == Family::kTcgen05) return run_grouped(gemm, quantize);
  backend.run(quantize, queue);
  backend.run(gemm, launch, queue);
}

void Multiplier::run_grouped(const GemmStep& gemm, QuantizeStep quantize) const {
  const bool up = gemm.stage == Stage::kExpertsUp;
  const bool linear = gemm.stage == Stage::kLinear;
  const bool finishes =
      up || (linear && !takes_grouped_sums(gemm.out, gemm.out_stride, gemm.outputs, gemm.dtype));
  const GroupedStep step{
      .gemm = gemm,
      .format = quantize.format,
      .sums = finishes ? workspace + layout.sums : gemm.out,
      .sums_stride = finishes ? round_up(gemm.rows(), 8) : gemm.out_stride,
      .scratch = workspace + layout.groups,
      .scale_rows = linear ? nullptr : reinterpret_cast<int*>(workspace + layout.scale_rows),
      .row_scales = reinterpret_cast<float*>(workspace + layout.group_row_scales)};

  quantize.grouped = true;
  quantize.scale_rows = step.scale_rows;
  if (up) {
    quantize.rows = gemm.schedule.slots;
    quantize.tally = gemm.schedule.tally;
    quantize.follows_sort = false;
    quantize.slot_of_row = gemm.schedule.slot_of_row;
    quantize.routing = gemm.routing;
    quantize.weights_on_input = gemm.weights_on_input;
  }
  backend.run(DescribeStep{step}, queue);
  backend.run(quantize, queue);
  backend.run(step, queue);
  if (finishes) backend.run(FinishStep{step}, queue);
}

}  // namespace anyfp4::core
