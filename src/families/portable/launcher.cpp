#include "cuda/stream.h"
#include "families/portable/kernels.h"

namespace anyfp4::core::portable {
namespace {

const void* entry_for(const Kernel& kernel, const Packed& weights, Dtype dtype) {
  const int block = weights.geometry.block;
  if constexpr (ANYFP4_WITH_PORTABLE_FP8) {
    if (kernel.is_fp8()) return fp8_entry(kernel.row, block, dtype);
  }
  const auto tiled = block == 16 ? entry<TiledLayout, 16> : entry<TiledLayout, 32>;
  const auto blackwell = block == 16 ? entry<BlackwellLayout, 16> : entry<BlackwellLayout, 32>;
  return (weights.layout == Layout::kTiled ? tiled : blackwell)(kernel.row, dtype);
}

class PortableLauncher final : public Launcher {
 public:
  void prepare(const Kernel& kernel, const Packed& weights, Dtype dtype,
               const Backend& backend) const override {
    backend.load(entry_for(kernel, weights, dtype), kPortableSharedBytes);
    prepare_to_quantize(kernel, weights, dtype, backend);
  }

  void run(const Work& work, const Plan& plan) const override {
    const Kernel& kernel = plan.kernel();
    const WorkspaceLayout layout = usual_workspace(plan, work.problem);
    const Stream stream(*work.backend, work.queue);
    const Sequence steps = loop_of(kernel) == Loop::kWidePrefill
                               ? Sequence(work, plan, layout, kernel.tokens, kWideWidthStep)
                               : Sequence(work, plan, layout);
    stream.run(steps, plan, [&](GemmStep gemm, const Launch& launch) {
      if (kernel.quantizes()) stream.quantize(quantize_for(gemm, kernel.input, work, layout));
      stream.launch_blocks(entry_for(kernel, gemm.weights, work.problem.dtype),
                           BlockParams(gemm, kernel), launch);
    });
  }
};

}  // namespace

const Launcher& launcher() {
  static const PortableLauncher instance;
  return instance;
}

}  // namespace anyfp4::core::portable
