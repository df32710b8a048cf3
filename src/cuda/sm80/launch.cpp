#include "cuda/sm80/launch.h"

namespace anyfp4::core {

GemmParams portable_params(const GemmStep& step, const Launch& shape, int group) {
  GemmParams params(step, group, shape.k_blocks);
  if (shape.kernel->family != Family::kPerSlot || step.stage != Stage::kExpertsUp) return params;
  // About what an H100 reads in the time between the two launches.
  constexpr int64_t kPrefetchBytes = 4 << 20;
  const int64_t warps = int64_t{step.rows() / kStripRows} * shape.k_warps;  // to a slot
  params.prefetch_stride = round_up(ceil_div(step.down_expert_bytes, warps), 128);
  params.prefetch_bytes = std::min<int64_t>(
      params.prefetch_stride, round_up(ceil_div(kPrefetchBytes, warps * step.schedule.slots), 128));
  return params;
}

dim3 portable_grid(const GemmStep& step, const Launch& shape, int group) {
  const int64_t strips = step.rows() / kStripRows;
  const int slots = step.schedule.slots;
  if (shape.kernel->family != Family::kPerSlot) {
    return grid_of(shape.row_blocks(step.rows()) * group,
                   ceil_div(step.schedule.tile_count, group));
  }
  return step.stage == Stage::kExpertsUp
             ? grid_of(ceil_div(strips * slots, shape.row_warps), 1)
             : grid_of(strips * shape.k_blocks, slots / step.routing.top_k);
}

}  // namespace anyfp4::core
