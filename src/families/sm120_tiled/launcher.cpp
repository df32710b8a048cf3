#include "cuda/jobs/launch.h"
#include "cuda/stream.h"
#include "families/sm120_tiled/kernels.h"

namespace anyfp4::core::sm120_tiled {
namespace {

const void* entry_for(const Kernel& kernel, const Packed& /*weights*/, Dtype /*dtype*/) {
  return entry(kernel.row);
}

class Sm120TiledLauncher final : public Launcher {
 public:
  void prepare(const Kernel& kernel, const Packed& /*weights*/, Dtype dtype,
               const Backend& backend) const override {
    backend.load(entry(kernel.row), kPortableSharedBytes);
    prepare_to_quantize(quantize_entry(kernel.input, dtype), kernel.input, backend);
  }

  void run(const Work& work, const Plan& plan) const override {
    const Kernel& kernel = plan.kernel();
    jobs::run_layer(work, plan, design_of(kernel), entry_for,
                    quantize_entry(kernel.input, work.problem.dtype));
  }
};

}  // namespace

const Launcher& launcher() {
  static const Sm120TiledLauncher instance;
  return instance;
}

}  // namespace anyfp4::core::sm120_tiled
