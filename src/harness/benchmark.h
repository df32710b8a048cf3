// Times a layer the way a model runs it: back to back, with weights that come from memory.
#pragma once

#include "harness/timing.h"
#include "harness/trial.h"

namespace anyfp4::core {

// Enough packed copies of a layer that going through them leaves none in cache.
std::vector<Layer> cold_copies(const LayerSpec& spec, const Backend& backend,
                               std::optional<Layout> layout = {});

// One batch, repeated over those copies. Each repeat of an MoE layer has the same routing with the
// experts renamed, so that it starts with those that have rested longest.
class Benchmark {
 public:
  // The arguments must outlive it.
  Benchmark(std::span<const Layer> copies, const LayerSpec& spec, const Inputs& inputs);

  // Compares a few tokens with the reference.
  Comparison check(const Plan& plan);

  double time_us(const Plan& plan, bool dependent_launch, double budget_us = 30000) const;

  // The larger of the time to move the bytes that the call touches, and to do its arithmetic.
  double floor_us(const Rates& rates, Precision allowed) const;
  double flops() const { return flops_; }

 private:
  std::span<const Layer> copies_;
  Trial trial_;
  std::vector<Memory> routings_;
  Reference reference_;
  int64_t calls_ = 0;
  double bytes_ = 0;
  double flops_ = 0;
};

}  // namespace anyfp4::core
