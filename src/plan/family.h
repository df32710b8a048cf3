// What a family of kernels tells the planner. None of it needs CUDA, or the device itself.
#pragma once

#include <optional>
#include <vector>

#include "plan/device.h"
#include "plan/plan.h"

namespace anyfp4::core {

enum class Serves { kAllLayers, kLinearOnly, kMoeOnly };

// How far a family's kernels have been proven. All but the first need admission on each device.
enum class Proof {
  kRan,       // as they are, on an H100 or a CPU
  kEmulated,  // on an H100, with the instructions that it lacks emulated
  kCompiled,  // their main loops have never run
};

struct Traits {
  bool on_gpu = true;
  Serves serves = Serves::kAllLayers;
  std::optional<Layout> only_layout;
  // It holds every legal scale, and is chosen only if nothing else can run.
  bool last_resort = false;
  // It gives a token the same bits in any batch, and the same as a device's other such kernels do.
  bool batch_invariant = false;
  bool takes_adapter = false;
  bool sums_atomically = false;  // where the layer allows it
};

// Each refusal is the one reason, or null for none. The planner itself checks what follows from a
// kernel's traits and its input format.
class Family {
 public:
  Family() = default;
  Family(const Family&) = delete;
  Family& operator=(const Family&) = delete;
  virtual ~Family() = default;

  virtual std::vector<Kernel> kernels() const = 0;
  virtual Traits traits(const Kernel& kernel) const = 0;
  virtual Proof proof() const = 0;
  virtual Arithmetic arithmetic(const Kernel& kernel) const = 0;

  virtual const char* device_refusal(const Kernel& kernel, const Device& device) const = 0;
  virtual const char* refusal(const Kernel& kernel, const Problem& problem) const = 0;

  // The name of the kernel that runs if this one is forced on a problem that others have taken
  // over.
  virtual const char* substitute(const Kernel& /*kernel*/, const Problem& /*problem*/) const {
    return nullptr;
  }

  // How it would run a problem that has tokens and isn't refused, and how long that would take.
  virtual Plan arrange(const Kernel& kernel, const Problem& problem,
                       const Device& device) const = 0;
  virtual double estimate_us(const Plan& plan, const Problem& problem,
                             const Device& device) const = 0;

  // Enough for any of its kernels. It must not shrink as tokens or top_k grow.
  virtual size_t workspace_bytes(const Problem& problem, const Device& device) const = 0;

  // What one plan touches of that, from its start.
  virtual size_t used_workspace_bytes(const Plan& /*plan*/, const Problem& problem,
                                      const Device& device) const {
    return workspace_bytes(problem, device);
  }
};

inline Traits traits_of(const Kernel& kernel) { return kernel.family->traits(kernel); }

inline bool needs_admission(const Kernel& kernel) { return kernel.family->proof() != Proof::kRan; }

inline const char* shared_memory_refusal(int bytes, const Device& device) {
  return bytes > device.shared_bytes_per_block
             ? "it needs more shared memory than the GPU gives a block"
             : nullptr;
}

}  // namespace anyfp4::core
