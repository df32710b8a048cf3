// Programmatic dependent launch (SM90 and later; nothing on older GPUs).
#pragma once

namespace anyfp4::core::ptx {

// Waits until the previous kernel has finished, and then lets the next one start.
//
// Every thread of every kernel of ours calls this before it exits, and before it writes what the
// previous kernel may use. Since the next kernel starts only after the wait, all that it may
// overlap is this one: before its own wait it can read whatever is older, such as weights, or the
// schedule of an MoE's second GEMM.
__device__ inline void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace anyfp4::core::ptx
