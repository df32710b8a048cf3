#include "plan/workspace.h"

#include "pack/block_order.h"
#include "plan/schedule.h"

namespace anyfp4::core {

WorkspaceLayout::WorkspaceLayout(const Problem& problem, const WorkspaceNeeds& needs)
    : copies_input(problem.scales_input || needs.fp32_rows) {
  const size_t activation_bytes = needs.fp32_rows ? sizeof(float) : 2;
  if (copies_input) input = take(problem.tokens * problem.first.columns, activation_bytes);
  const int64_t input_rows = needs.input_row_for_each_slot ? problem.slots() : problem.tokens;
  const int64_t hidden_rows = needs.quantizes_hidden_in_place ? 0 : problem.slots();
  const auto larger_gemm = [&](auto row_bytes, InputFormat format, int64_t spare_rows) {
    return std::max((input_rows + spare_rows) * row_bytes(format, problem.first.columns),
                    (hidden_rows + spare_rows) * row_bytes(format, problem.down.columns));
  };
  // Each is sized for the format that takes the most.
  if (needs.quantizes) {
    const auto row_bytes = [&](InputFormat format, int64_t columns) {
      return needs.records ? needs.records->row_bytes(columns)
                           : quantized_row_bytes(format, columns);
    };
    quantized = take(larger_gemm(row_bytes, InputFormat::kFp8, 0), 1);
    row_scales = take(problem.slots(), sizeof(float));
  }
  if (needs.block_scales) {
    block_scales =
        take(larger_gemm(block_scales_in_row, InputFormat::kNvfp4, needs.spare_scale_rows), 1);
  }
  if (!problem.is_moe()) {
    partials = take(needs.parts_of_sums, sizeof(float));
    return;
  }
  tiles = take(problem.slots(), sizeof(TokenTile));
  slot_of_row = take(problem.slots(), sizeof(int));
  row_of_slot = take(problem.slots(), sizeof(int));
  tally = take(1, sizeof(Tally));
  counters = take(problem.experts, sizeof(int));
  if (const auto& records = needs.records) {
    hidden = take(problem.slots(), records->row_bytes(problem.down.columns));
    block_scales = take(problem.slots(), records->wide_scale_bytes(problem.down.columns));
  } else {
    hidden = take(problem.slots() * problem.down.columns, activation_bytes);
  }
  partials = take(problem.slots() * problem.down.rows, needs.bf16_partials ? 2 : sizeof(float));
  // The sort is done before the GEMMs start.
  if (sort_blocks(problem.slots(), problem.experts) > 1) counters = partials;
}

}  // namespace anyfp4::core
