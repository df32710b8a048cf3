// A family of persistent kernels for a GPU that we haven't timed. Its estimates count MMAs and
// bytes, with shares that are guesses, and `anyfp4 tune` corrects the result.
#pragma once

#include "cuda/jobs/design.h"
#include "plan/family.h"

namespace anyfp4::core::jobs {

class UntimedFamily : public Family {
 public:
  Traits traits(const Kernel& kernel) const override;
  Proof proof() const override { return Proof::kEmulated; }
  Arithmetic arithmetic(const Kernel& kernel) const override;
  const char* refusal(const Kernel& kernel, const Problem& problem) const override;
  Plan arrange(const Kernel& kernel, const Problem& problem, const Device& device) const override;
  double estimate_us(const Plan& plan, const Problem& problem, const Device& device) const override;
  size_t workspace_bytes(const Problem& problem, const Device& device) const override;
  size_t used_workspace_bytes(const Plan& plan, const Problem& problem,
                              const Device& device) const override;

 private:
  virtual Design design(const Kernel& kernel) const = 0;

  // What its main loop reaches, with all SMs.
  virtual double flops_per_us(const Kernel& kernel, const Device& device) const = 0;

  double estimate_gemm_us(const Launch& launch, const WeightShape& shape, const Load& load,
                          const Device& device) const;
};

}  // namespace anyfp4::core::jobs
