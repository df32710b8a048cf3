#include "layer/workspace.h"

#include <utility>

#include "layer/steps.h"
#include "pack/block_order.h"

namespace anyfp4::core {

WorkspaceLayout workspace_layout(const Problem& problem, const Device& device, bool scales_input) {
  validate_batch(problem);
  WorkspaceLayout layout;
  if (problem.tokens == 0) return layout;
  const auto take = [&](size_t count, size_t element_bytes) {
    return std::exchange(layout.bytes, layout.bytes + round_up(count * element_bytes, size_t{128}));
  };
  const bool on_gpu = device.is_gpu();
  const bool quantizes = on_gpu && problem.precision != Precision::kA16;
  const bool native = quantizes && problem.layout == Layout::kBlackwell && device.has_fp4();
  const bool grouped = native && device.has_tcgen05();
  const int64_t groups = std::clamp<int64_t>(problem.experts, 1, problem.slots());

  const size_t activation_bytes = on_gpu ? 2 : sizeof(float);
  if (scales_input || !on_gpu) {
    layout.input = take(problem.tokens * problem.first.columns, activation_bytes);
  }
  // A grouped GEMM can't gather, so its input has a row for each slot.
  const auto larger_gemm = [&](auto row_bytes, int64_t spare_rows) {
    return std::max(
        ((grouped ? problem.slots() : problem.tokens) + spare_rows) * row_bytes(problem.first),
        (problem.slots() + spare_rows) * row_bytes(problem.down));
  };
  if (quantizes) {
    const auto codes = [](const WeightShape& shape) {
      return quantized_row_bytes(InputFormat::kFp8, shape.columns);
    };
    layout.quantized = take(larger_gemm(codes, 0), 1);
    layout.row_scales = take(problem.slots(), sizeof(float));
  }
  if (native) {
    const auto scales = [](const WeightShape& shape) {
      return block_scales_in_row(InputFormat::kNvfp4, shape.columns);
    };
    layout.block_scales = take(larger_gemm(scales, grouped ? first_scale_row(groups, 0) : 0), 1);
  }
  if (grouped) {
    layout.groups = take(grouped_scratch_bytes(groups, device.sm_count), 1);
    layout.scale_rows = take(problem.slots(), sizeof(int));
    if (problem.in_place) {
      layout.group_row_scales =
          take(groups * std::max(problem.first.rows, problem.down.rows), sizeof(float));
    }
    const int64_t rows =
        problem.is_moe() ? problem.slots() : std::min<int64_t>(problem.tokens, kMostStagedTokens);
    layout.sums = take(rows * round_up(problem.first.rows, 8), 2);
  }
  if (problem.is_moe()) {
    layout.tiles = take(problem.slots(), sizeof(TokenTile));
    layout.slot_of_row = take(problem.slots(), sizeof(int));
    layout.row_of_slot = take(problem.slots(), sizeof(int));
    layout.tally = take(1, sizeof(Tally));
    layout.counters = take(problem.experts, sizeof(int));
    layout.hidden = take(problem.slots() * problem.down.columns, activation_bytes);
    layout.partials = take(problem.slots() * problem.down.rows, sizeof(float));
    // Several blocks have at most two counters to a slot, and are done before the GEMMs start.
    if (sort_blocks(problem.slots(), problem.experts) > 1) layout.counters = layout.partials;
  }
  return layout;
}

}  // namespace anyfp4::core
