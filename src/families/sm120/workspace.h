#pragma once

#include "plan/workspace.h"

namespace anyfp4::core::sm120 {

inline WorkspaceLayout workspace_of(const Problem& problem) {
  return {problem, {.quantizes = true, .block_scales = true}};
}

}  // namespace anyfp4::core::sm120
