#include "cuda/jobs/untimed_family.h"
#include "families/sm100_tmem/kernels.h"

namespace anyfp4::core::sm100_tmem {
namespace {

class Sm100TmemFamily final : public jobs::UntimedFamily {
 public:
  std::vector<Kernel> kernels() const override { return {kKernels.begin(), kKernels.end()}; }

  const char* device_refusal(const Kernel&, const Device& device) const override {
    if (!device.has_tcgen05()) return "it is for sm_100, sm_103 and sm_110";
    if (!device.has_family_image()) return "this build has no code for the GPU's family";
    return shared_memory_refusal(kLargeSharedBytes, device);
  }

 private:
  jobs::Design design(const Kernel& kernel) const override { return design_of(kernel); }

  // At 16 bits tcgen05 has half of FP8's rate.
  double flops_per_us(const Kernel& kernel, const Device& device) const override {
    return 0.6 * device.fp8_flops_per_us * 8 / bits_of(kernel.input);
  }
};

}  // namespace

const Family& family() {
  static const Sm100TmemFamily instance;
  return instance;
}

}  // namespace anyfp4::core::sm100_tmem
