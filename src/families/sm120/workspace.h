#pragma once

#include "plan/workspace.h"

namespace anyfp4::core::sm120 {

inline WorkspaceLayout workspace_of(const Problem& problem, bool bf16_partials) {
  return {problem, {.quantizes = true, .block_scales = true, .bf16_partials = bf16_partials}};
}

}  // namespace anyfp4::core::sm120
