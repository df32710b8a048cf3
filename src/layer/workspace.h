// How a call divides its workspace. The sizes grow with tokens x top_k and don't depend on the
// kernel, so a workspace for the largest batch serves every smaller one.
#pragma once

#include <cstddef>

#include "plan/device.h"
#include "plan/problem.h"

namespace anyfp4::core {

// Offsets in bytes.
struct WorkspaceLayout {
  size_t input = 0;
  size_t quantized = 0;  // the input's rows, and later the hidden ones
  size_t row_scales = 0;
  size_t block_scales = 0;
  size_t tiles = 0;
  size_t slot_of_row = 0;
  size_t row_of_slot = 0;
  size_t tally = 0;
  size_t counters = 0;
  size_t hidden = 0;
  size_t partials = 0;

  // For a grouped GEMM.
  size_t groups = 0;
  size_t scale_rows = 0;
  size_t group_row_scales = 0;
  size_t sums = 0;

  size_t bytes = 0;
};

// A linear layer whose sums must pass through the workspace takes this many tokens at a time, which
// is enough to hide the reading of its weights.
constexpr int kMostStagedTokens = 1024;

WorkspaceLayout workspace_layout(const Problem& problem, const Device& device, bool scales_input);

}  // namespace anyfp4::core
