// How a call divides its workspace. The sizes grow with tokens x top_k and don't depend on the
// kernel, so a workspace for the largest batch serves every smaller one.
#pragma once

#include <cstddef>

#include "plan/problem.h"

namespace anyfp4::core {

// Offsets in bytes.
struct WorkspaceLayout {
  size_t input = 0;
  size_t fp8_rows = 0;  // the input's, and later the hidden rows
  size_t fp8_scales = 0;
  size_t tiles = 0;
  size_t slot_of_row = 0;
  size_t row_of_slot = 0;
  size_t tally = 0;
  size_t counters = 0;
  size_t hidden = 0;
  size_t partials = 0;
  size_t bytes = 0;
};

WorkspaceLayout workspace_layout(const Problem& problem, bool on_gpu, bool scales_input);

}  // namespace anyfp4::core
