// How one block of a launch tells another that it has written something.
#pragma once

namespace anyfp4::core::ptx {

// A thread that acquires what this wrote sees the writes that came before it.
__device__ inline void add_releasing(void* counter, uint32_t amount) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

__device__ inline int load_acquiring(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Each word is acquired by itself.
__device__ inline int4 load_acquiring(const int4* words) {
  int4 v;
  asm volatile("ld.acquire.gpu.global.v4.s32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(words)
               : "memory");
  return v;
}

// The same in two steps, so that several loads can be in flight.
__device__ inline float load_relaxed(const float* flag) {
  float value;
  asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(value) : "l"(flag) : "memory");
  return value;
}

__device__ inline void fence_acquiring() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

}  // namespace anyfp4::core::ptx
