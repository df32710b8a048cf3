// What follows from a Design for the planner and the launcher alike. None of it needs CUDA.
#pragma once

#include "cuda/jobs/design.h"
#include "plan/workspace.h"

namespace anyfp4::core::jobs {

// A launch decodes one format. To be quantized there, a row of the intermediate must fit in a
// stage, and have room for its padding.
inline bool runs_in_one_launch(const Design& design, const Problem& problem) {
  const WeightShape& down = problem.down;
  const int64_t row_bytes = 2 * down.columns;
  return problem.first.format == down.format && problem.first.block == down.block &&
         (!design.kernel.quantizes() || (row_bytes >= design.quantized_row_bytes(down.columns) &&
                                         row_bytes <= design.stage_bytes_to_quantize()));
}

// Whatever the plan and the dtype.
inline WorkspaceNeeds needs_of(const Design& design, const Problem& problem) {
  return {.quantizes = design.kernel.quantizes(),
          .records = design.in_records() ? std::optional(design.records()) : std::nullopt,
          .quantizes_hidden_in_place = runs_in_one_launch(design, problem)};
}

inline WorkspaceLayout workspace_of(const Design& design, const Plan& plan,
                                    const Problem& problem) {
  WorkspaceNeeds needs = needs_of(design, problem);
  needs.bf16_partials = has_bf16_partials(plan.arithmetic, problem.dtype);
  if (const int parts = plan.first.k_blocks; parts > 1) {
    needs.parts_of_sums = parts * problem.tokens * problem.outputs();
  }
  return {problem, needs};
}

// Of the jobs' MMAs, in tokens.
inline double mean_width(const Design& design, const Load& load) {
  const double multiple = design.token_multiple;
  return std::max(multiple, (load.slots + load.experts * multiple / 2) / load.tiles);
}

}  // namespace anyfp4::core::jobs
