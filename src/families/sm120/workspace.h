#pragma once

#include "plan/workspace.h"

namespace anyfp4::core::sm120 {

inline WorkspaceLayout workspace_of(const Problem& problem, bool bf16_partials) {
  return {problem, {.quantizes = true, .block_scales = true, .bf16_partials = bf16_partials}};
}

inline WorkspaceLayout workspace_of(const Plan& plan, const Problem& problem) {
  return workspace_of(problem, has_bf16_partials(plan.arithmetic, problem.dtype));
}

}  // namespace anyfp4::core::sm120
