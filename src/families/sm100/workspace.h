#pragma once

#include "families/sm100/steps.h"
#include "pack/block_order.h"
#include "plan/device.h"
#include "plan/workspace.h"

namespace anyfp4::core::sm100 {

// A linear layer whose sums must pass through the workspace takes this many tokens at a time, which
// is enough to hide the reading of its weights.
constexpr int kMostStagedTokens = 1024;

inline bool is_dense(const Kernel& kernel) { return kernel.tokens == kPairTile; }

inline Gpu gpu_of(const Device& device) { return {device.sm_count, device.l2_bytes / 2}; }

// The grouped GEMM takes all of a group's tokens for one block of rows, and then the next block. So
// a group whose x outgrew L2 would read it from memory for every block, and is cut into several.
inline int most_group_tokens(const Problem& problem, InputFormat format, const Device& device) {
  constexpr int64_t kTile = BlackwellLayout::kRowMultiple;
  const int64_t columns = std::max(problem.first.columns, problem.down.columns);
  const int64_t tiles = gpu_of(device).reused_bytes / quantized_row_bytes(format, columns) / kTile;
  return static_cast<int>(std::max<int64_t>(tiles, 1) * kTile);
}

struct GroupedWorkspace : WorkspaceLayout {
  GroupedWorkspace(const Problem& problem, const Device& device)
      : GroupedWorkspace(problem, device.sm_count, most_groups(problem, device)) {}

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
        sums(take(rows_of_sums(problem) * round_up(problem.first.rows, problem.gated ? 16 : 8),
                  2)) {}

  // A linear layer goes a piece at a time. MXFP8 has the shortest groups.
  static int64_t most_groups(const Problem& problem, const Device& device) {
    if (!problem.is_moe()) return 1;
    return most_tiles(problem, most_group_tokens(problem, InputFormat::kMxfp8, device), true);
  }
  static int64_t most_rows(const Problem& problem) {
    return std::max(problem.first.rows, problem.down.rows);
  }
  static int64_t rows_of_sums(const Problem& problem) {
    return problem.is_moe() ? problem.slots()
                            : std::min<int64_t>(problem.tokens, kMostStagedTokens);
  }
};

}  // namespace anyfp4::core::sm100
