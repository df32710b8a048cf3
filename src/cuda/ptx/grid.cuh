// A launch's place on the GPU, and programmatic dependent launch (SM90 and later; nothing on older
// GPUs).
#pragma once

#include <cstdint>

namespace anyfp4::core::ptx {

// It is more where the SMs' numbers have gaps, so it only serves for hints.
__device__ inline uint32_t about_the_sm_count() {
  uint32_t count;
  asm("mov.u32 %0, %%nsmid;" : "=r"(count));
  return count;
}

__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel starts once every block has called this, or exited. One thread's call may count
// for its block, but an H100 waits for every warp's.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Waits until the previous kernel has finished, and then lets the next one start.
//
// Every kernel of ours waits before it ends, and a thread does before it writes what the previous
// kernel may use. Since the next kernel starts only after the wait, all that it may overlap is this
// one: before its own wait it can read whatever is older, such as weights, or the schedule of an
// MoE's second GEMM. The exceptions are a QuantizeStep with a head start, clear_output(), and a
// SortStep that starts_next_early.
__device__ inline void follow_previous_kernel() {
  wait_for_previous_kernel();
  let_next_kernel_start();
}

}  // namespace anyfp4::core::ptx
