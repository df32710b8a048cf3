#include "cuda/stream.h"
#include "families/sm120/kernels.h"
#include "families/sm120/workspace.h"

namespace anyfp4::core::sm120 {
namespace {

class Sm120Launcher final : public Launcher {
 public:
  void prepare(const Kernel& kernel, const Packed& weights, Dtype dtype,
               const Backend& backend) const override {
    backend.load(entry(kernel.row, dtype), kPortableSharedBytes);
    prepare_to_quantize(kernel, weights, dtype, backend);
  }

  void run(const Work& work, const Plan& plan) const override {
    const Kernel& kernel = plan.kernel();
    const WorkspaceLayout layout = workspace_of(plan, work.problem);
    const Stream stream(*work.backend, work.queue);
    stream.run(Sequence(work, plan, layout), plan, [&](GemmStep gemm, const Launch& launch) {
      const QuantizeStep quantize = quantize_for(gemm, kernel.input, work, layout);
      stream.quantize(quantize);
      stream.launch_blocks(entry(kernel.row, work.problem.dtype),
                           Params{{gemm, kernel}, quantize.block_scales}, launch);
    });
  }
};

}  // namespace

const Launcher& launcher() {
  static const Sm120Launcher instance;
  return instance;
}

}  // namespace anyfp4::core::sm120
