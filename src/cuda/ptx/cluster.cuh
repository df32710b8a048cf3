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

// The same in two steps. A thread that needs nothing from the others may leave out the second.
__device__ inline void arrive_at_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ inline void wait_for_cluster() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// The same place in the shared memory of the cluster's block `rank`.
__device__ inline uint32_t in_block(uint32_t address, uint32_t rank) {
  uint32_t result;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(result) : "r"(address), "r"(rank));
  return result;
}

// arrive(), at an address from in_block().
__device__ inline void arrive_in_cluster(uint32_t barrier, int count) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier), "r"(count)
               : "memory");
}

// copy_box(), to the same place and barrier in both blocks of a cluster of two.
__device__ inline void copy_box_to_pair(uint32_t to, const void* tensor_map, int column, int row,
                                        int plane, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], 3;" ::"r"(to),
      "l"(tensor_map), "r"(column), "r"(row), "r"(plane), "r"(barrier)
      : "memory");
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
