// Clusters: blocks that run at the same time and can reach each other's shared memory (SM90 and
// later).
#pragma once

#include <cstdint>

namespace anyfp4::core::ptx {

// Comes between initializing barriers and a sync_cluster() after which other blocks use them.
__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Of all threads that haven't exited. It orders no writes, which spares it a slow fence.
__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

// The same place in the shared memory of the cluster's block `rank`.
__device__ inline uint32_t in_block(uint32_t address, uint32_t rank) {
  uint32_t result;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(result) : "r"(address), "r"(rank));
  return result;
}

// These store, and report their bytes to a barrier in the same block.
__device__ inline void send(uint32_t to, float value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(to),
      "f"(value), "r"(barrier)
      : "memory");
}

__device__ inline void send(uint32_t to, const float (&v)[4], uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
      "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "r"(barrier)
      : "memory");
}

}  // namespace anyfp4::core::ptx
