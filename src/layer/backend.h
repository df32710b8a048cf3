// What a layer needs from the device that it lives on.
#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include "layer/router.h"
#include "layer/steps.h"
#include "pack/pack_row.h"
#include "plan/device.h"
#include "plan/kernels.h"

namespace anyfp4::core {

using Memory = std::shared_ptr<uint8_t>;

struct Queue {
  void* stream = nullptr;
  bool dependent_launch = true;
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual const Device& device() const = 0;
  // The same with its profile, which is read again if `anyfp4 tune` has run since.
  std::shared_ptr<const Device> tuned_device() const;

  virtual const std::string& name() const = 0;  // "cpu" or "cuda:N"
  virtual int index() const { return 0; }       // that N

  // These four have finished when they return. Either side of a copy may be host memory.
  virtual Memory allocate(size_t bytes) const = 0;
  virtual void fill(void* to, uint8_t value, size_t bytes) const = 0;
  virtual void copy(void* to, const void* from, size_t bytes) const = 0;
  virtual std::vector<PackReport> pack(std::span<const PackJob> jobs) const = 0;

  // Does now whatever a first call on such weights would otherwise have to do.
  virtual void prepare(const Packed& weights) const = 0;

  virtual void run(const RouteStep& step, const Queue& queue) const = 0;
  virtual void run(const InputStep& step, const Queue& queue) const = 0;
  virtual void run(const SortStep& step, const Queue& queue) const = 0;
  virtual void run(const GemmStep& step, const Launch& launch, const Queue& queue) const = 0;
  virtual void run(const GemmStep& up, const GemmStep& down, const Launch& launch,
                   const Queue& queue) const = 0;
  virtual void run(const SumStep& step, const Queue& queue) const = 0;

  // Only GPU kernels have these steps.
  virtual void run(const QuantizeStep& step, const Queue& queue) const;
  virtual void run(const DescribeStep& step, const Queue& queue) const;
  virtual void run(const GroupedStep& step, const Queue& queue) const;
  virtual void run(const FinishStep& step, const Queue& queue) const;

 private:
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const Device> tuned_device_;
  mutable std::filesystem::file_time_type profile_time_;
};

// `name` is "cpu", "cuda", "cuda:N", or empty for the current GPU if there is one, else the CPU.
// Backends live as long as the process.
const Backend& find_backend(std::string_view name);

const Backend& cpu_backend();

// Null if the machine has no GPU. A negative index means the current one.
const Backend* gpu_backend(int index);

}  // namespace anyfp4::core
