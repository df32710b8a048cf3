// Enqueues kernels: a family's own, and the passes that families share.
#pragma once

#include "cuda/block_params.h"
#include "cuda/runtime.h"
#include "layer/sequence.h"

namespace anyfp4::core {

// It makes the backend's GPU current while it lives.
class Stream : public DeviceScope {
 public:
  Stream(const Backend& backend, const Queue& queue)
      : DeviceScope(backend.index()),
        device_(&backend.device()),
        queue_{queue.stream, queue.dependent_launch && backend.has_dependent_launch()} {}

  // With dependent launch, unless the call turned that off. So the kernel must call
  // ptx::follow_previous_kernel().
  template <typename Params>
  void launch(const void* entry, const Params& params, dim3 grid, dim3 block, size_t shared = 0,
              unsigned cluster = 1) const {
    launch_with(entry, &params, grid, block, shared, cluster);
  }

  // `Params` is BlockParams, or derives from it.
  template <typename Params>
  void launch_blocks(const void* entry, const Params& params, const Launch& shape) const {
    const int64_t row_blocks = ceil_div(params.gemm.rows(), shape.rows());
    launch(
        entry, params,
        grid_of(row_blocks * params.group, ceil_div(params.gemm.schedule.tile_count, params.group)),
        dim3(32, shape.k_warps, shape.row_warps), shape.shared_bytes);
  }

  // Scaling the input and sorting, if the sequence has them.
  void start(const Sequence& steps) const;
  // `entry` is a family's own kernel for that, if it has one.
  void quantize(const QuantizeStep& step, const void* entry = nullptr) const;
  void sum(SumStep step) const;
  // In that one's place, but straight after start(), where the down GEMM adds to the output.
  void clear(const SumStep& step) const;

  // The whole sequence. `multiply` takes a GemmStep and its Launch.
  template <typename Multiply>
  void run(const Sequence& steps, const Plan& plan, Multiply multiply) const {
    start(steps);
    multiply(steps.first, plan.first);
    if (steps.first.stage == Stage::kLinear) return;
    multiply(steps.down, plan.down);
    sum(steps.sum);
  }

 private:
  void launch_with(const void* entry, const void* params, dim3 grid, dim3 block, size_t shared,
                   unsigned cluster) const;

  const Device* device_;
  Queue queue_;
};

// For Launcher::prepare(). It does nothing for a kernel that takes 16 bits.
void prepare_to_quantize(const Kernel& kernel, const Packed& weights, Dtype dtype,
                         const Backend& backend);
void prepare_to_quantize(const void* entry, InputFormat format, const Backend& backend);

}  // namespace anyfp4::core
