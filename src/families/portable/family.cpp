#include "plan/family.h"

#include "families/portable/cost.h"
#include "families/portable/kernels.h"
#include "plan/cost.h"
#include "plan/workspace.h"

namespace anyfp4::core::portable {
namespace {

Launch launch_of(const Kernel& kernel, int row_warps, int k_warps, int tile_tokens) {
  Launch launch{&kernel, row_warps, k_warps};
  launch.shared_bytes = shared_bytes(loop_of(kernel), launch, tile_tokens);
  return launch;
}

Launch smallest_launch(const Kernel& kernel, int tile_tokens) {
  return loop_of(kernel) == Loop::kDecode
             ? launch_of(kernel, 4, 1, tile_tokens)
             : launch_of(kernel, kernel.row_warps, kernel.k_warps, tile_tokens);
}

// Splits K until the GPU is full and no warp runs long, since the last to finish run alone. On an
// H100 this is within 2% of the best arrangement, on average.
Launch arrange_decode(const Kernel& kernel, const WeightShape& shape, const Load& load,
                      const Device& device) {
  constexpr int kStripsThatFillAnSm = 24;
  constexpr int kMostSplits = 16;
  const int64_t most_steps = 8 * kernel.strips;
  const int64_t steps = ceil_div(shape.columns, kDecodeStepColumns);
  const double strips = static_cast<double>(ceil_div(shape.rows, kStripRows)) * load.tiles;
  Launch launch = smallest_launch(kernel, load.tile_tokens);
  while (launch.k_warps < kMostSplits) {
    const Launch finer =
        launch_of(kernel, ceil_div(launch.row_warps, 2), 2 * launch.k_warps, load.tile_tokens);
    const bool has_room =
        steps >= finer.k_warps && strips * finer.k_warps <= kStripsThatFillAnSm * device.sm_count;
    const bool runs_long = steps > most_steps * launch.k_warps;
    const bool fits =
        finer.shared_bytes <= std::min(device.shared_bytes_per_block, kPortableSharedBytes);
    if (!(has_room || runs_long) || !fits) break;
    launch = finer;
  }
  return launch;
}

class PortableFamily final : public Family {
 public:
  std::vector<Kernel> kernels() const override { return {kKernels.begin(), kKernels.end()}; }

  Traits traits(const Kernel& kernel) const override {
    if (kernel.is_fp8()) return {.only_layout = Layout::kTiled, .takes_adapter = true};
    // The prefill kernels that don't split K put it through the same MMAs in the same order. The
    // scalar one has another order, but a layer that needs it gets it for every batch.
    const bool scalar = loop_of(kernel) == Loop::kScalar;
    const bool wide = loop_of(kernel) == Loop::kWidePrefill;
    return {.only_layout = wide ? std::optional(Layout::kTiled) : std::nullopt,
            .last_resort = scalar,
            .batch_invariant = scalar || kernel.k_warps == 1,
            .takes_adapter = true};
  }

  Proof proof() const override { return Proof::kRan; }

  // For a few tokens the partials' bytes don't count.
  Arithmetic arithmetic(const Kernel& kernel) const override {
    const Loop loop = loop_of(kernel);
    return {.input = kernel.input,
            .rounds_partials = loop == Loop::kPrefill || loop == Loop::kWidePrefill};
  }

  const char* device_refusal(const Kernel& kernel, const Device& device) const override {
    if (kernel.is_fp8() && !device.has_fp8_mma_sync()) {
      return "it is for sm_89, sm_120 and sm_121, in a build with their code";
    }
    return shared_memory_refusal(smallest_launch(kernel, kernel.tokens).shared_bytes, device);
  }

  const char* refusal(const Kernel&, const Problem&) const override { return nullptr; }

  Plan arrange(const Kernel& kernel, const Problem& problem, const Device& device) const override {
    const Loop loop = loop_of(kernel);
    const auto arrange_gemm = [&](const WeightShape& shape, const Load& load) {
      const Launch launch = loop == Loop::kDecode ? arrange_decode(kernel, shape, load, device)
                                                  : smallest_launch(kernel, load.tile_tokens);
      return loop == Loop::kScalar ? launch : spread_evenly(launch, shape, load, device);
    };
    return plan_each_gemm(problem, expected_load(problem, kernel), needs_sort(problem),
                          arrange_gemm);
  }

  double estimate_us(const Plan& plan, const Problem& problem,
                     const Device& device) const override {
    const bool decode = loop_of(plan.kernel()) == Loop::kDecode;
    return estimate_passes_us(plan, problem, device,
                              decode ? estimate_decode_us : estimate_prefill_us);
  }

  size_t workspace_bytes(const Problem& problem, const Device&) const override {
    return usual_workspace(problem).bytes;
  }

  size_t used_workspace_bytes(const Plan& plan, const Problem& problem,
                              const Device&) const override {
    return usual_workspace(plan, problem).bytes;
  }
};

}  // namespace

const Family& family() {
  static const PortableFamily instance;
  return instance;
}

}  // namespace anyfp4::core::portable
