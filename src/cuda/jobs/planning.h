// What follows from a Design for the planner and the launcher alike. None of it needs CUDA.
#pragma once

#include "cuda/jobs/design.h"
#include "plan/device.h"
#include "plan/workspace.h"

namespace anyfp4::core::jobs {

// What a quantizing job reads of a row of the intermediate.
inline int64_t bytes_to_quantize(const Design& design, int64_t columns) {
  return design.in_records() ? design.records().wide_scale_bytes(columns) : 2 * columns;
}

// A launch decodes one format. To be quantized there, a row of the intermediate must fit in a
// stage and, to be rounded where it lies, have room for its padding.
inline bool runs_in_one_launch(const Design& design, const Problem& problem) {
  const WeightShape& down = problem.down;
  if (problem.first.format != down.format || problem.first.block != down.block) return false;
  const int64_t bytes = bytes_to_quantize(design, down.columns);
  return !design.kernel.quantizes() ||
         (bytes <= design.stage_bytes_to_quantize() &&
          (design.in_records() || bytes >= design.quantized_row_bytes(down.columns)));
}

// Whatever the plan and the dtype.
inline WorkspaceNeeds needs_of(const Design& design, const Problem& problem) {
  return {.quantizes = design.kernel.quantizes(),
          .records = design.in_records() ? std::optional(design.records()) : std::nullopt,
          .quantizes_hidden_in_place = design.in_records() || runs_in_one_launch(design, problem)};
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

// For JobOrder::pass_parts. An atomic sum saves bytes only while the columns that it adds to stay
// in L2, and beside the stream of weights a sixth of it does. But each pass reads the intermediate
// again, so that must be small, as it is only in records.
inline int parts_to_a_pass(const Design& design, const Problem& problem, const Device& device) {
  const int64_t rows = design.strips() * kStripRows;
  const int64_t parts = ceil_div(problem.down.rows, rows);
  const int64_t kept = device.l2_bytes / 6 / (2 * rows * problem.tokens);
  if (!design.in_records() || kept == 0 || 2 * kept >= parts) return 0;
  const int64_t moves = ceil_div(parts, kept) + 1;
  const int64_t missed_sums = 4 * problem.down.rows;
  return 3 * moves * design.quantized_row_bytes(problem.down.columns) < 2 * missed_sums
             ? static_cast<int>(kept)
             : 0;
}

// Of the jobs' MMAs, in tokens.
inline double mean_width(const Design& design, const Load& load) {
  const double multiple = design.token_multiple;
  return std::max(multiple, (load.slots + load.experts * multiple / 2) / load.tiles);
}

}  // namespace anyfp4::core::jobs
