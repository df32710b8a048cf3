#pragma once

#include "families/sm100/steps.h"
#include "pack/block_order.h"
#include "plan/workspace.h"

namespace anyfp4::core::sm100 {

// A linear layer whose sums must pass through the workspace takes this many tokens at a time, which
// is enough to hide the reading of its weights.
constexpr int kMostStagedTokens = 1024;

struct GroupedWorkspace : WorkspaceLayout {
  GroupedWorkspace(const Problem& problem, int sm_count)
      : GroupedWorkspace(problem, sm_count,
                         std::clamp<int64_t>(problem.experts, 1, problem.slots())) {}

  size_t descriptors = 0;
  size_t scale_rows = 0;
  size_t group_row_scales = 0;
  size_t sums = 0;

 private:
  GroupedWorkspace(const Problem& problem, int sm_count, int64_t groups)
      : WorkspaceLayout(problem, {.quantizes = true,
                                  .block_scales = true,
                                  .input_row_for_each_slot = true,
                                  .spare_scale_rows = first_scale_row(groups, 0)}),
        descriptors(take(grouped_scratch_bytes(groups, sm_count), 1)),
        scale_rows(take(problem.slots(), sizeof(int))),
        group_row_scales(take(problem.in_place ? groups * most_rows(problem) : 0, sizeof(float))),
        sums(take(rows_of_sums(problem) * round_up(problem.first.rows, 8), 2)) {}

  static int64_t most_rows(const Problem& problem) {
    return std::max(problem.first.rows, problem.down.rows);
  }
  static int64_t rows_of_sums(const Problem& problem) {
    return problem.is_moe() ? problem.slots()
                            : std::min<int64_t>(problem.tokens, kMostStagedTokens);
  }
};

}  // namespace anyfp4::core::sm100
