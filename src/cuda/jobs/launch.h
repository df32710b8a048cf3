// Enqueues a whole layer around the persistent kernel.
#pragma once

#include "cuda/jobs/design.h"
#include "layer/launcher.h"

namespace anyfp4::core::jobs {

class JobsLauncher final : public Launcher {
 public:
  struct Code {
    Design (*design_of)(const Kernel& kernel);
    // For weights of that block. It takes a Params.
    const void* (*entry)(size_t row, int block, Dtype dtype);
    // For x in records. It takes a QuantizeStep.
    const void* (*quantize_entry)(InputFormat format, Dtype dtype) = nullptr;
  };

  explicit JobsLauncher(const Code& code) : code_(code) {}

  void prepare(const Kernel& kernel, const Packed& weights, Dtype dtype,
               const Backend& backend) const override;
  void run(const Work& work, const Plan& plan) const override;

 private:
  Code code_;
};

}  // namespace anyfp4::core::jobs
