// What a layer needs from the device that it lives on.
#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include "layer/logits.h"
#include "layer/router.h"
#include "pack/unpack_row.h"
#include "plan/device.h"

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
  // Likewise, once its native kernels have been checked. A process tries that only once.
  std::shared_ptr<const Device> admitted_device() const;

  virtual const std::string& name() const = 0;  // "cpu" or "cuda:N"
  virtual int index() const { return 0; }       // that N

  // These five have finished when they return. Either side of a copy may be host memory, and
  // so may a job's arrays. Jobs that go together have one shape.
  virtual Memory allocate(size_t bytes) const = 0;
  virtual void fill(void* to, uint8_t value, size_t bytes) const = 0;
  virtual void copy(void* to, const void* from, size_t bytes) const = 0;
  virtual std::vector<PackReport> pack(std::span<const PackJob> jobs) const = 0;
  virtual void unpack(std::span<const UnpackJob> jobs) const = 0;

  virtual void find_logits(const LogitsStep& step, const Queue& queue) const = 0;
  virtual void route(const RouteStep& step, const Queue& queue) const = 0;

  // A GPU kernel is loaded on first use, which can wait for running work. This does it now, and
  // allows it that much dynamic shared memory.
  virtual void load(const void* /*entry*/, int /*shared_bytes*/) const {}
  virtual bool has_dependent_launch() const { return false; }

 private:
  mutable std::once_flag admission_;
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
