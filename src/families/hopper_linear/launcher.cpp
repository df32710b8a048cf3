#include <bit>
#include <numeric>

#include "cuda/stream.h"
#include "cuda/tensor_map.h"
#include "families/hopper_linear/params.h"

namespace anyfp4::core::hopper_linear {
namespace {

const void* entry_for(const Kernel& kernel, const Packed& weights, Dtype dtype) {
  return (weights.geometry.block == 16 ? entry<16> : entry<32>)(kernel.row, dtype);
}

Params params_of(const Launch& launch, const GemmStep& step, const LaterRows& later, int sm_count) {
  const Kernel& kernel = *launch.kernel;
  const WgmmaLayout layout(kernel);
  const int tokens = step.schedule.slots;
  const int tiles = step.schedule.tile_count;
  const int group = tiles_in_group(kernel, tiles, 1);
  const bool paired = is_paired(launch, step.rows(), step.inputs, tiles, sm_count);
  const int64_t blocks = round_up(row_blocks(launch, step.rows()), paired ? 2 : 1);
  Params params{.cache_policy = cache_policy_for(tiles),
                .divisors = {GroupDivisor(group), GroupDivisor((tiles - 1) % group + 1)},
                .tokens = tokens,
                .tiles = static_cast<uint32_t>(tiles),
                .group = static_cast<uint32_t>(group),
                .row_blocks = static_cast<uint32_t>(paired ? blocks / 2 : blocks),
                .wide_blocks = static_cast<int>(blocks - launch.narrow_blocks),
                .steps = ceil_div(step.inputs, step_columns(kernel)),
                .split_bits = std::countr_zero(static_cast<unsigned>(launch.k_blocks)),
                .stored_tokens = std::gcd(kernel.tokens / launch.k_blocks, WgmmaLayout::kBoxTokens),
                .paired = paired,
                .ragged = is_ragged(kernel, step.inputs),
                .in_boxes = reinterpret_cast<uintptr_t>(step.out) % 16 == 0 &&
                            step.out_stride % 8 == 0 && step.outputs % 8 == 0 &&
                            (!step.activates || step.activation.has_formula()),
                .activates = step.activates,
                .gemm = step,
                .activation = step.activation,
                .x_scales = step.x_scales,
                .later = later};

  for (int narrow = 0; narrow <= (launch.narrow_blocks > 0 ? 1 : 0); ++narrow) {
    map_weights(params.weights.at(narrow), step.weights, 1, launch.rows() - narrow * kWarpgroupRows,
                64 * layout.stage_tiles);
  }
  const auto map_x = [&](CUtensorMap& map, int tile_tokens) {
    map_tensor(map, step.x,
               {{kInputRowBytes / 2, 2, kInputRowBytes / 2},
                {tokens, (kernel.is_fp8() ? 1 : 2) * step.x_stride, round_up(tile_tokens, 8)},
                {params.steps, kInputRowBytes, layout.stage_steps}},
               CU_TENSOR_MAP_SWIZZLE_128B);
  };
  if (!params.ragged && tokens >= kernel.tokens)
    map_x(params.x[0], kernel.tokens / (paired ? 2 : 1));
  if (!params.ragged && tokens % kernel.tokens != 0) map_x(params.x[1], tokens % kernel.tokens);
  if (params.in_boxes && stores_by_tma(kernel.tokens)) {
    map_tensor(params.out, step.out,
               {{step.outputs, 2, kWarpgroupRows / (step.gated() ? 2 : 1)},
                {tokens, 2 * step.out_stride, params.stored_tokens}},
               step.gated() ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B);
  }
  return params;
}

// The start of each block's part of K, in the strips of the first wave. More than these bytes
// would hold up the loads of x.
HeadStart head_start_of(const Launch& launch, const GemmStep& step, int sm_count, int64_t run_bytes,
                        int64_t all_bytes) {
  const Kernel& kernel = *launch.kernel;
  const Packed& weights = step.weights;
  const int together = launch.k_blocks * tiles_in_group(kernel, step.schedule.tile_count, 1);
  const int rows = std::min(weights.geometry.rows, ceil_div(sm_count, together) * launch.rows());
  const int64_t runs = int64_t{rows / kStripRows} * launch.k_blocks;
  const int64_t stride =
      TiledLayout::tile_offset(weights.geometry, kStripRows, 0) / launch.k_blocks;
  const int64_t lines = std::min({run_bytes, all_bytes / runs, stride}) / 128;
  if (lines == 0) return {};
  return {weights.data, static_cast<uint32_t>(stride), static_cast<uint32_t>(runs),
          static_cast<uint32_t>(lines)};
}

// Cuts the pass short by the tiles that the GEMM quantizes for itself.
LaterRows leave_later_rows(const Launch& launch, QuantizeStep& pass) {
  if (launch.later_tiles > 0) {
    const int tile_tokens = launch.kernel->tokens;
    const int first = (ceil_div(pass.rows, tile_tokens) - launch.later_tiles) * tile_tokens;
    pass.zeros = pass.rows - first;
    pass.rows = first;
  }
  return {.first = pass.rows,
          .static_scale = pass.static_scale,
          .static_inverse = 1 / pass.static_scale,
          .x = pass.x,
          .x_stride = pass.x_stride,
          .out = pass.out,
          .marks = reinterpret_cast<uint32_t*>(pass.scales)};
}

class HopperLinearLauncher final : public Launcher {
 public:
  void prepare(const Kernel& kernel, const Packed& weights, Dtype dtype,
               const Backend& backend) const override {
    backend.load(entry_for(kernel, weights, dtype), most_shared_bytes(kernel));
    prepare_to_quantize(kernel, weights, dtype, backend);
  }

  void run(const Work& work, const Plan& plan) const override {
    const Kernel& kernel = plan.kernel();
    const Launch& launch = plan.first;
    const WorkspaceLayout layout = usual_workspace(plan, work.problem);
    Sequence steps(work, plan, layout);
    const Stream stream(*work.backend, work.queue);
    stream.start(steps);
    const int sm_count = work.backend->device().sm_count;
    // With more tokens, quantizing itself keeps memory busy.
    const bool pass_prefetches = kernel.quantizes() && work.problem.tokens <= 128;
    LaterRows later{};
    if (kernel.quantizes()) {
      QuantizeStep quantize = quantize_for(steps.first, kernel.input, work, layout);
      if (pass_prefetches) {
        const int64_t bytes = std::min<int64_t>(steps.first.weights.expert_bytes / 6, 8 << 20);
        quantize.head_start = head_start_of(launch, steps.first, sm_count, bytes, bytes);
      }
      later = leave_later_rows(launch, quantize);
      stream.quantize(quantize);
    }

    stream.bind_context();
    Params params = params_of(launch, steps.first, later, sm_count);
    if (!pass_prefetches) {
      // Blocks of half an SM may be loading under the kernel before, which more would hold up.
      const int run_bytes = 4096 / blocks_to_an_sm(kernel);
      params.head_start = head_start_of(launch, steps.first, sm_count, run_bytes, 3 << 20);
    }
    const int64_t tiles = row_blocks(launch, steps.first.rows()) * params.tiles;
    // Parts of K are added up where the next tile's loads would go, so there is no next tile.
    const int64_t blocks = launch.k_blocks * launch.k_warps > 1
                               ? tiles * launch.k_blocks
                               : std::min<int64_t>(tiles, sm_count);
    stream.launch(entry_for(kernel, params.gemm.weights, work.problem.dtype), params, blocks,
                  dim3(32, launch.threads() / 32), launch.shared_bytes,
                  params.paired ? 2 : launch.k_blocks);
  }
};

}  // namespace

const Launcher& launcher() {
  static const HopperLinearLauncher instance;
  return instance;
}

}  // namespace anyfp4::core::hopper_linear
