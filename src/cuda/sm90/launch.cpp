#include "cuda/sm90/launch.h"

#include <bit>
#include <numeric>

#include "cuda/sm90/tensor_map.h"

namespace anyfp4::core {

WgmmaParams wgmma_params(const Launch& launch, const GemmStep& step, int group) {
  const Kernel& kernel = *launch.kernel;
  const WgmmaLayout layout(kernel);
  const int64_t row_blocks = launch.row_blocks(step.rows());
  const bool linear = step.stage == Stage::kLinear;
  WgmmaParams params{
      .weights = map_of_weights(step, launch.rows(), 64 * layout.stage_tiles),
      .gemm = step,
      .group = static_cast<uint32_t>(group),
      .row_blocks = static_cast<uint32_t>(row_blocks),
      .wide_blocks = static_cast<int>(row_blocks - launch.narrow_blocks),
      .steps = ceil_div(step.inputs, step_columns(kernel)),
      .split_bits = std::countr_zero(static_cast<unsigned>(launch.k_blocks)),
      // Rows of FP8 are padded to whole steps.
      .gathers = !linear || (!kernel.is_fp8() && step.inputs % step_columns(kernel) != 0)};

  const int tokens = step.schedule.slots;
  const auto map_of_x = [&](int tile_tokens) {
    return map_of(step.x,
                  {{kInputRowBytes / 2, 2, kInputRowBytes / 2},
                   {tokens, (kernel.is_fp8() ? 1 : 2) * step.x_stride, round_up(tile_tokens, 8)},
                   {params.steps, kInputRowBytes, layout.stage_steps}},
                  CU_TENSOR_MAP_SWIZZLE_128B);
  };
  if (!params.gathers && tokens >= kernel.tokens) params.x[0] = map_of_x(kernel.tokens);
  if (!params.gathers && tokens % kernel.tokens != 0)
    params.x[1] = map_of_x(tokens % kernel.tokens);
  if (linear && reinterpret_cast<uintptr_t>(step.out) % 16 == 0 && step.out_stride % 8 == 0 &&
      step.outputs % 8 == 0) {
    params.stored_tokens = std::gcd(kernel.tokens / launch.k_blocks, WgmmaLayout::kBoxTokens);
    params.out = map_of(
        step.out,
        {{step.outputs, 2, kWarpgroupRows}, {tokens, 2 * step.out_stride, params.stored_tokens}},
        CU_TENSOR_MAP_SWIZZLE_128B);
  }
  return params;
}

}  // namespace anyfp4::core
