// A backend that passes the steps of 16-bit kernels on to another, for tests that change one of
// them.
#pragma once

#include "layer/backend.h"

namespace anyfp4::core {

class WrappedBackend : public Backend {
 public:
  explicit WrappedBackend(const Backend& real) : real_(&real) {}

  const Device& device() const override { return real_->device(); }
  const std::string& name() const override { return real_->name(); }
  int index() const override { return real_->index(); }

  Memory allocate(size_t bytes) const override { return real_->allocate(bytes); }
  void fill(void* to, uint8_t value, size_t bytes) const override { real_->fill(to, value, bytes); }
  void copy(void* to, const void* from, size_t bytes) const override {
    real_->copy(to, from, bytes);
  }
  std::vector<PackReport> pack(std::span<const PackJob> jobs) const override {
    return real_->pack(jobs);
  }
  void prepare(const Packed& weights) const override { real_->prepare(weights); }

  void run(const RouteStep& step, const Queue& queue) const override { real_->run(step, queue); }
  void run(const InputStep& step, const Queue& queue) const override { real_->run(step, queue); }
  void run(const SortStep& step, const Queue& queue) const override { real_->run(step, queue); }
  void run(const SumStep& step, const Queue& queue) const override { real_->run(step, queue); }
  void run(const GemmStep& step, const Launch& launch, const Queue& queue) const override {
    real_->run(step, launch, queue);
  }
  void run(const GemmStep& up, const GemmStep& down, const Launch& launch,
           const Queue& queue) const override {
    real_->run(up, down, launch, queue);
  }

 private:
  const Backend* real_;
};

}  // namespace anyfp4::core
