#include "cuda/jobs/launch.h"
#include "cuda/stream.h"
#include "families/hopper_experts/kernels.h"

namespace anyfp4::core::hopper_experts {
namespace {

const void* entry_for(const Kernel& kernel, const Packed& weights, Dtype dtype) {
  return (weights.geometry.block == 16 ? entry<16> : entry<32>)(kernel.row, dtype);
}

class HopperExpertsLauncher final : public Launcher {
 public:
  void prepare(const Kernel& kernel, const Packed& weights, Dtype dtype,
               const Backend& backend) const override {
    backend.load(entry_for(kernel, weights, dtype), kLargeSharedBytes);
    prepare_to_quantize(kernel, weights, dtype, backend);
  }

  void run(const Work& work, const Plan& plan) const override {
    jobs::run_layer(work, plan, design_of(plan.kernel()), entry_for);
  }
};

}  // namespace

const Launcher& launcher() {
  static const HopperExpertsLauncher instance;
  return instance;
}

}  // namespace anyfp4::core::hopper_experts
