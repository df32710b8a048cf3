#pragma once

#include "plan/kernel.h"
#include "plan/workspace.h"

namespace anyfp4::core::cpu {

// A task has 64 rows, and up to 48 tokens.
inline constexpr Kernel kKernel{"cpu_simd", 48, 4, 1, 1, 1, 0};

inline WorkspaceLayout workspace_of(const Problem& problem) {
  return {problem, {.fp32_rows = true}};
}

}  // namespace anyfp4::core::cpu
