// A call as the usual sequence of steps, each reading what the last left in the workspace. A
// launcher runs them with its own GEMMs, or takes from them what it needs.
#pragma once

#include <optional>

#include "layer/launcher.h"
#include "plan/workspace.h"

namespace anyfp4::core {

struct Sequence {
  // Tiles have at most `tile_tokens`, and the sort cuts them at multiples of `tile_multiple`.
  Sequence(const Work& work, const Plan& plan, const WorkspaceLayout& layout, int tile_tokens,
           int tile_multiple);

  // With the plan's tiles, which cost the same however full they are.
  Sequence(const Work& work, const Plan& plan, const WorkspaceLayout& layout)
      : Sequence(work, plan, layout, plan.load.tile_tokens, plan.load.tile_tokens) {}

  std::optional<InputStep> input;
  std::optional<SortStep> sort;
  GemmStep first;
  GemmStep down;  // these two for an MoE only
  SumStep sum;
};

// The step that rounds a GEMM's input, which the GEMM then reads instead.
QuantizeStep quantize_for(GemmStep& gemm, InputFormat format, const Work& work,
                          const WorkspaceLayout& layout);

}  // namespace anyfp4::core
