// Verifies and times one kernel after another, on layers that it keeps between them.
#pragma once

#include <map>
#include <optional>
#include <tuple>

#include "harness/benchmark.h"
#include "harness/exported.h"
#include "plan/tuning.h"

namespace anyfp4::core {

class Workbench {
 public:
  explicit Workbench(const Backend& backend) : backend_(&backend) {}

  // Throws if the kernel fails or gives a wrong result. The kernel of last resort isn't timed.
  std::vector<Timing> examine(const Kernel& kernel);

 private:
  // Those up to kManyExperts are verified and packed, the next three are verified in place, and the
  // last two are timed.
  enum class Shape {
    kSmallLinear,
    kSmallMoe,
    kManyExperts,
    kLinearInPlace,
    kMoeInPlace,
    kMoeInHalves,
    kLargeLinear,
    kLargeMoe
  };

  // Which of a batch's slots name an expert.
  enum class Slots { kAll, kMostlyOnFewExperts, kNone };

  struct Batch {
    Inputs inputs;
    std::optional<Reference> reference;
    std::optional<Benchmark> benchmark;
  };

  struct Subject {
    LayerSpec spec;
    std::optional<Exported> exported;
    std::vector<Layer> copies;
    std::map<std::tuple<int64_t, Dtype, Slots>, Batch> batches;
  };

  LayerSpec spec_of(Shape shape, Format format);
  Subject& subject(Shape shape, Format format, Layout layout);
  Batch& batch(Subject& subject, int64_t tokens, Dtype dtype, Slots slots = Slots::kAll);
  void verify(const Kernel& kernel, Subject& subject, int64_t tokens, Dtype dtype,
              Slots slots = Slots::kAll, bool atomic_sum = false);
  void verify_not_finite(const Kernel& kernel, Subject& subject);
  void verify_packed(const Kernel& kernel, Format format, Layout layout);
  void verify_in_place(const Kernel& kernel);
  Timing time(const Kernel& kernel, Subject& subject, int64_t tokens);

  const Backend* backend_;
  Synthetic random_;
  std::map<std::tuple<Shape, Format, Layout>, Subject> subjects_;
};

}  // namespace anyfp4::core
