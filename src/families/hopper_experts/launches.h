#pragma once

#include "families/hopper_experts/kernels.h"
#include "plan/workspace.h"

namespace anyfp4::core::hopper_experts {

// A launch decodes one format. In FP8, a row of the intermediate must fit in a stage, and have room
// for its padding.
inline bool runs_in_one_launch(const Kernel& kernel, const Problem& problem) {
  const int64_t row_bytes = 2 * problem.down.columns;
  return problem.first.format == problem.down.format && problem.first.block == problem.down.block &&
         (!kernel.is_fp8() ||
          (row_bytes >= kFp8GroupColumns && row_bytes <= stage_bytes_to_quantize(kernel)));
}

inline WorkspaceLayout workspace_of(const Plan& plan, const Problem& problem) {
  WorkspaceNeeds needs = usual_needs(plan, problem);
  needs.quantizes_hidden_in_place = runs_in_one_launch(plan.kernel(), problem);
  return {problem, needs};
}

}  // namespace anyfp4::core::hopper_experts
