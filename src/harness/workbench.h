// Verifies and times one kernel after another, on layers that it keeps between them.
#pragma once

#include <map>
#include <optional>
#include <tuple>

#include "harness/benchmark.h"
#include "plan/tuning.h"

namespace anyfp4::core {

class Workbench {
 public:
  explicit Workbench(const Backend& backend) : backend_(&backend) {}

  // Throws if the kernel fails or gives a wrong result. The kernel of last resort isn't timed.
  std::vector<Timing> examine(const Kernel& kernel);

 private:
  enum class Shape { kSmallLinear, kSmallMoe, kLargeLinear, kLargeMoe };

  struct Batch {
    Inputs inputs;
    std::optional<Reference> reference;
    std::optional<Benchmark> benchmark;
  };

  struct Subject {
    LayerSpec spec;
    std::vector<Layer> copies;
    std::map<std::pair<int64_t, Dtype>, Batch> batches;
  };

  Subject& subject(Shape shape, Format format, Layout layout);
  Batch& batch(Subject& subject, int64_t tokens, Dtype dtype);
  void verify(const Kernel& kernel, Subject& subject, int64_t tokens, Dtype dtype);
  Timing time(const Kernel& kernel, Subject& subject, int64_t tokens);

  const Backend* backend_;
  Synthetic random_;
  std::map<std::tuple<Shape, Format, Layout>, Subject> subjects_;
};

}  // namespace anyfp4::core
