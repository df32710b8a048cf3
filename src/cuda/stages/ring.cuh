// The ring of stages between a block's loading warps and its computing ones.
#pragma once

#include "cuda/ptx/barrier.cuh"

namespace anyfp4::core {

// A position in the ring. Each stage has one barrier for "full" and one for "empty".
template <int kStages, int kStride = 1>
class Ring {
  static_assert(kStages % kStride == 0);

 public:
  static constexpr int kBytes = 16 * kStages;

  __device__ explicit Ring(uint32_t barriers, uint32_t stage = 0, uint32_t parity = 0)
      : barriers_(barriers), stage_(stage), parity_(parity) {}

  __device__ void init(int producer_arrivals, int consumer_arrivals) const {
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::init_barrier(barriers_ + 16 * stage, producer_arrivals);
      ptx::init_barrier(barriers_ + 16 * stage + 8, consumer_arrivals);
    }
  }

  __device__ uint32_t stage() const { return stage_; }
  __device__ uint32_t full() const { return barriers_ + 16 * stage_; }
  __device__ uint32_t empty() const { return full() + 8; }
  __device__ bool is_full() const { return ptx::phase_has_ended(full(), parity_); }
  __device__ void wait_until_full() const { ptx::wait_for_phase(full(), parity_); }
  __device__ void wait_until_empty() const { ptx::wait_for_phase(empty(), parity_ ^ 1); }

  // For a producer that looks back at a stage that it has filled.
  __device__ bool is_released() const { return ptx::phase_has_ended(empty(), parity_); }
  __device__ void wait_until_released() const { ptx::wait_for_phase(empty(), parity_); }

  __device__ void advance() {
    if ((stage_ += kStride) < kStages) return;
    stage_ = kStride == 1 ? 0 : stage_ - kStages;
    parity_ ^= 1;
  }

  // Calls visit() at each of the next `count` stages, and so advances. Only the end of a lap pays
  // for wrapping around.
  template <typename Visitor>
  __device__ __forceinline__ void for_each(uint32_t count, Visitor visit) {
    static_assert(kStride == 1);
#pragma unroll 1
    while (count > 0) {
      // With min(), this would leave the uniform registers.
      const uint32_t end = count < kStages - stage_ ? stage_ + count : kStages;
      count -= end - stage_;
#pragma unroll 1
      do visit();
      while (++stage_ != end);
      if (stage_ == kStages) {
        stage_ = 0;
        parity_ ^= 1;
      }
    }
  }

 private:
  uint32_t barriers_;
  uint32_t stage_;
  uint32_t parity_;
};

}  // namespace anyfp4::core
