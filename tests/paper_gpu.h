// An RTX PRO 6000 that can only plan, and a folder of its own for each test's profiles.
#pragma once

#include <gtest/gtest.h>

#include "harness/synthetic.h"
#include "layer/layer.h"
#include "plan/profile.h"
#include "wrapped_backend.h"

namespace anyfp4::core {

class PaperGpu : public WrappedBackend {
 public:
  // Warnings come once for each name.
  PaperGpu() : WrappedBackend(cpu_backend()) {
    device_.name = testing::UnitTest::GetInstance()->current_test_info()->name();
  }

  const Device& device() const override { return device_; }
  std::vector<PackReport> pack(std::span<const PackJob> jobs) const override {
    return std::vector<PackReport>(jobs.size());
  }

 private:
  Device device_ = describe_gpu(120, ANYFP4_ALL_IMAGES);
};

// NOLINTBEGIN(concurrency-mt-unsafe)
class PaperGpuTest : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = testing::TempDir() + "anyfp4-XXXXXX";
    folder_ = mkdtemp(pattern.data());
    set("ANYFP4_CACHE_DIR", folder_ / "cache");
  }
  void TearDown() override {
    for (const char* name : variables_) unsetenv(name);
    std::filesystem::remove_all(folder_);
  }

  void set(const char* variable, const std::string& value) {
    setenv(variables_.emplace_back(variable), value.c_str(), 1);
  }

  const std::filesystem::path& folder() const { return folder_; }
  const PaperGpu& gpu() const { return gpu_; }

  // The prefill kernel of a new layer, and what making it wrote to stderr.
  std::pair<std::string, std::string> make_layer(Precision precision = Precision::kA4,
                                                 Format format = Format::kNvfp4) const {
    Synthetic random;
    LayerSpec spec = random.linear({format, usual_block(format), 4096, 4096});
    spec.precision = precision;
    testing::internal::CaptureStderr();
    const std::string kernel = Layer(spec, gpu_).plan({.tokens = 8192}).kernel().name;
    return {kernel, testing::internal::GetCapturedStderr()};
  }

 private:
  std::filesystem::path folder_;
  std::vector<const char*> variables_;
  PaperGpu gpu_;
};
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace anyfp4::core
