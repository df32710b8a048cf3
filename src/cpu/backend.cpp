// The CPU backend: memory, packing and routing.

#include "layer/backend.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "cpu/parallel.h"
#include "layer/route_token.h"

namespace anyfp4::core {
namespace {

PackReport pack_matrix(const PackJob& job) {
  const WeightShape& shape = job.place.shape;
  const auto write = shape.block == 16 ? write_row<PanelLayout, 16> : write_row<PanelLayout, 32>;
  int span = 0;
  int illegal_row = INT_MAX;
  // clang-format off
#pragma omp parallel for reduction(max : span) reduction(min : illegal_row) \
    if (shape.rows * shape.columns > kParallelWork)
  // clang-format on
  for (int row = 0; row < shape.rows; ++row) {
    const RowScan scan = scan_row(job, row, 0, 1);
    if (scan.illegal) illegal_row = std::min(illegal_row, row);
    span = std::max(span, write(job, row, shift_of(job.place, scan), 0, 1));
  }
  return {.scale_span = span, .illegal_row = illegal_row};
}

void unpack_matrix(const UnpackJob& job) {
  const WeightShape& shape = job.place.shape;
  const auto read = shape.block == 16 ? read_row<PanelLayout, 16> : read_row<PanelLayout, 32>;
#pragma omp parallel for if (shape.rows * shape.columns > kParallelWork)
  for (int row = 0; row < shape.rows; ++row) read(job, row, 0, 1);
}

struct LoneThread {
  static constexpr int kCount = 1;
  int index = 0;

  static void sync() {}
  static auto largest(auto own) { return own; }
  static float sum(float own) { return own; }
};

class CpuBackend final : public Backend {
 public:
  const Device& device() const override { return device_; }
  const std::string& name() const override { return name_; }

  Memory allocate(size_t bytes) const override {
    static constexpr std::align_val_t kCacheLine{64};
    return {static_cast<uint8_t*>(operator new(bytes, kCacheLine)),
            [](uint8_t* pointer) { operator delete(pointer, kCacheLine); }};
  }

  void fill(void* to, uint8_t value, size_t bytes) const override { std::memset(to, value, bytes); }

  void copy(void* to, const void* from, size_t bytes) const override {
    std::copy_n(static_cast<const uint8_t*>(from), bytes, static_cast<uint8_t*>(to));
  }

  std::vector<PackReport> pack(std::span<const PackJob> jobs) const override {
    std::vector<PackReport> reports(jobs.size());
    std::transform(jobs.begin(), jobs.end(), reports.begin(), pack_matrix);
    return reports;
  }

  void unpack(std::span<const UnpackJob> jobs) const override {
    std::for_each(jobs.begin(), jobs.end(), unpack_matrix);
  }

  void find_logits(const LogitsStep& step, const Queue& /*queue*/) const override {
    const int64_t count = step.tokens * step.experts;
#pragma omp parallel for if (count > kParallelWork / step.inputs)
    for (int64_t index = 0; index < count; ++index) {
      const int64_t x = index / step.experts * step.x_stride;
      const int64_t weight = index % step.experts * step.inputs;
      float sum =
          step.bias != nullptr ? load_float(step.bias, step.dtype, index % step.experts) : 0;
      for (int k = 0; k < step.inputs; ++k) {
        sum +=
            load_float(step.x, step.dtype, x + k) * load_float(step.weight, step.dtype, weight + k);
      }
      store_float(step.logits, step.logits_dtype, index, sum);
    }
  }

  void route(const RouteStep& step, const Queue& /*queue*/) const override {
#pragma omp parallel for if (step.tokens * step.experts > kParallelWork / step.top_k)
    for (int64_t token = 0; token < step.tokens; ++token) {
      RouteCache cache{};
      route_token(step, token, LoneThread{}, cache, [&](int expert) {
        return load_float(step.logits, step.dtype, token * step.stride + expert);
      });
    }
  }

 private:
  Device device_ = describe_device("cpu");
  std::string name_ = "cpu";
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace anyfp4::core
