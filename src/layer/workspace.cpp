#include "layer/workspace.h"

#include <utility>

#include "layer/steps.h"
#include "pack/fp8_order.h"

namespace anyfp4::core {

WorkspaceLayout workspace_layout(const Problem& problem, bool on_gpu, bool scales_input) {
  validate_batch(problem);
  WorkspaceLayout layout;
  if (problem.tokens == 0) return layout;
  const auto take = [&](size_t count, size_t element_bytes) {
    return std::exchange(layout.bytes, layout.bytes + round_up(count * element_bytes, size_t{128}));
  };
  const size_t activation_bytes = on_gpu ? 2 : sizeof(float);
  if (scales_input || !on_gpu) {
    layout.input = take(problem.tokens * problem.first.columns, activation_bytes);
  }
  if (on_gpu && problem.precision != Precision::kA16) {
    layout.fp8_rows = take(std::max(problem.tokens * fp8_row_bytes(problem.first.columns),
                                    problem.slots() * fp8_row_bytes(problem.down.columns)),
                           1);
    layout.fp8_scales = take(problem.slots(), sizeof(float));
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
