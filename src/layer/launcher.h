// The half of a family that runs on the device's host.
#pragma once

#include "layer/backend.h"
#include "layer/projection.h"
#include "layer/steps.h"
#include "plan/plan.h"

namespace anyfp4::core {

// A call that has been checked, and whose workspace is large enough. It has at least one token.
struct Work {
  const Backend* backend = nullptr;
  Queue queue;
  Problem problem;
  Projection first;
  Projection down;
  MoeOptions moe;
  const void* x = nullptr;
  int64_t x_stride = 0;
  void* out = nullptr;
  int64_t out_stride = 0;
  Routing routing;
  Adapter adapter;
  uint8_t* workspace = nullptr;
  const RouteStep* route = nullptr;  // that fills the routing, for a launcher that takes_logits()

  template <typename T = uint8_t>
  T* scratch(size_t offset) const {
    return reinterpret_cast<T*>(workspace + offset);
  }

  // The same for at most `most` tokens, from `first_token` on.
  Work piece(int64_t first_token, int64_t most) const;
};

class Launcher {
 public:
  Launcher() = default;
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;
  virtual ~Launcher() = default;

  // Does now whatever a first call of this kernel on such weights would otherwise have to do.
  virtual void prepare(const Kernel& kernel, const Packed& weights, Dtype dtype,
                       const Backend& backend) const = 0;

  // Whether run() would do such routing itself. Otherwise it has been enqueued before.
  virtual bool takes_logits(const Work& /*work*/, const RouteStep& /*route*/) const {
    return false;
  }

  // Enqueues the whole layer. It allocates nothing, and never waits for the device. The plan may
  // have been made for a longer piece of the same call.
  virtual void run(const Work& work, const Plan& plan) const = 0;
};

}  // namespace anyfp4::core
