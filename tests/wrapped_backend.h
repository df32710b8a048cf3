// A backend that passes everything on to another, for tests that change a part of it.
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
  void unpack(std::span<const UnpackJob> jobs) const override { real_->unpack(jobs); }
  void find_logits(const LogitsStep& step, const Queue& queue) const override {
    real_->find_logits(step, queue);
  }
  void route(const RouteStep& step, const Queue& queue) const override {
    real_->route(step, queue);
  }
  void load(const void* entry, int shared_bytes) const override {
    real_->load(entry, shared_bytes);
  }
  bool has_dependent_launch() const override { return real_->has_dependent_launch(); }

 private:
  const Backend* real_;
};

}  // namespace anyfp4::core
