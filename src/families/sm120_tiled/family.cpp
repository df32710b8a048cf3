#include "cuda/jobs/untimed_family.h"
#include "families/sm120_tiled/kernels.h"

namespace anyfp4::core::sm120_tiled {
namespace {

class Sm120TiledFamily final : public jobs::UntimedFamily {
 public:
  std::vector<Kernel> kernels() const override { return {kKernels.begin(), kKernels.end()}; }

  const char* device_refusal(const Kernel&, const Device& device) const override {
    if (device.capability / 10 != 12) return "it is for sm_120 and sm_121";
    if (!device.has_family_image()) return "this build has no code for sm_120f";
    return shared_memory_refusal(kPortableSharedBytes, device);
  }

  const char* refusal(const Kernel& kernel, const Problem& problem) const override {
    return kernel.input == InputFormat::kNvfp4 && problem.scale_span > kWidestHalvedSpan
               ? "a row's scales lie more than 2^13 apart, which it can't give the MMA"
               : UntimedFamily::refusal(kernel, problem);
  }

 private:
  jobs::Design design(const Kernel& kernel) const override { return design_of(kernel); }

  double flops_per_us(const Kernel& kernel, const Device& device) const override {
    return device.flops_per_us_at(kernel.precision()) * (kernel.strips == 1 ? 0.7 : 0.85);
  }
};

}  // namespace

const Family& family() {
  static const Sm120TiledFamily instance;
  return instance;
}

}  // namespace anyfp4::core::sm120_tiled
