// An MoE layer for a token or two, in two launches and with no sort.
//
// Each slot is a GEMM of its own, and a warp has one strip of one slot. The second launch puts all
// of a token's slots in one block, or cluster, so it ends with the weighted sum.
//
// The whole layer takes about 10 us, and every warp of an SM runs its start and its end at the same
// time. So all that can be is done before the wait for the previous kernel, and the ends are a few
// instructions rather than the general epilogue.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/stages/block_router.cuh"
#include "cuda/stages/elements.cuh"
#include "families/per_slot/strip_warp.cuh"

namespace anyfp4::core::per_slot {

// A lane's row of a strip: its scale and bias.
template <typename L>
struct RowFinish {
  __device__ void load(const Packed& weights, int expert, int strip, bool with_bias) {
    const int row = strip * kStripRows + row_in_strip();
    const int64_t index = weights.row_index(expert, row);
    scale = __ldcg(weights.row_scale<L>(expert, row));
    if (with_bias && weights.bias != nullptr) bias = __ldcg(weights.bias + index);
  }

  float scale = 0;
  float bias = 0;
};

// The second launch has no room on an SM until the first leaves it, and memory would stand idle in
// between. So each warp, as it ends, sends for a piece of its expert's down weights.
__device__ inline void prefetch_down(const UpParams& gemm, int expert, uint32_t piece) {
  const int64_t first = int64_t{piece} * gemm.prefetch_stride;
  if (threadIdx.x > 0 || first >= gemm.down_expert_bytes) return;
  ptx::prefetch_bytes(gemm.down_weights + expert * gemm.down_expert_bytes + first,
                      std::min<int64_t>(gemm.prefetch_bytes, gemm.down_expert_bytes - first));
}

// Blocks are (32, k_warps, strips). Neighbouring strips belong to different slots, so that empty
// slots leave no SM idle.
template <typename T, typename L, int kBlock>
__global__ void __maxnreg__(kKernel.registers) up(const __grid_constant__ UpParams gemm) {
  extern __shared__ __align__(128) uint8_t shared[];
  const int k_warps = blockDim.y;
  const int k_warp = __shfl_sync(~0U, threadIdx.y, 0);
  const int row_warp = __shfl_sync(~0U, threadIdx.z, 0);
  const int warp = k_warp + k_warps * row_warp;
  const uint32_t unit = blockIdx.x * blockDim.z + row_warp;
  const uint32_t slot = unit % gemm.slots;
  const int strip = unit / gemm.slots;
  const uint32_t token = slot / gemm.routing.top_k;
  const int place = ptx::opaque(gemm.routing.place_of(token, slot - token * gemm.routing.top_k));
  auto* parts = reinterpret_cast<float*>(shared + kHeaderBytes);
  StripWarp<T, L, kBlock> work(
      gemm, static_cast<const T*>(gemm.x) + token * gemm.x_stride, strip, k_warp, k_warps,
      ptx::shared_address(parts + k_warps * blockDim.z * kStripRows), warp);

  auto& choice = *reinterpret_cast<RouterChoice*>(shared + gemm.choice_offset);
  const BlockRouter router(gemm.route, choice, *reinterpret_cast<RouterScratch*>(shared), warp,
                           k_warps * blockDim.z);
  const bool routes = gemm.route.tokens > 0;
  int expert;
  if (routes) {
    router.prepare();
    ptx::wait_for_previous_kernel();
    if (blockIdx.x > 0) ptx::let_next_kernel_start();
    router.choose(0);
    expert = gemm.routing.expert_at(place, choice.ids[max(place, 0)]);
  } else {
    // The previous kernel may still be writing the ids, but their line can be on its way.
    if (warp == 0) ptx::prefetch_line(gemm.routing.ids);
    ptx::follow_previous_kernel();
    expert = gemm.routing.expert_in(place);
  }
  if (strip * kStripRows >= gemm.rows()) expert = -1;
  const bool filled = __any_sync(~0U, expert >= 0);
  RowFinish<L> finish;
  float sum = 0;
  if (filled) {
    work.start(expert);
    if (k_warp == 0) finish.load(gemm.weights, expert, strip, true);
  }
  // Two warps store the routing while their first weights are on their way. The second launch reads
  // the ids before its wait, so it mustn't start until they are in L2.
  if (routes && warp == 0 && blockIdx.x == 0) {
    router.store_ids(0);
    __threadfence();
    __syncwarp();
    ptx::let_next_kernel_start();
  }
  if (routes && warp == 0 && blockIdx.x == gridDim.x - 1) router.store_weights(0);
  if (filled) {
    sum = work.multiply();
    prefetch_down(gemm, expert, strip * k_warps + k_warp);
  }
  if (k_warps > 1) {
    if (holds_a_row()) parts[warp * kStripRows + row_in_strip()] = sum;
    __syncthreads();
  }
  if (!filled || k_warp > 0) return;

#pragma unroll 4
  for (int i = 1; i < k_warps; ++i) sum += parts[(warp + i) * kStripRows + row_in_strip()];
  float factor = sums_factor(gemm.weights.scale_code);
  if (gemm.weights_on_input) factor *= gemm.routing.input_weight(slot);
  // With a gate, row g + 8 is the up for row g, and the next lane has it.
  const bool gated = gemm.activation.gated();
  const float own = fmaf(sum * factor, finish.scale, finish.bias);
  const float next = __shfl_down_sync(~0U, own, gated ? 1 : 0);
  if (!holds_a_row() || (gated && row_in_strip() >= 8)) return;
  const int column = strip * (gated ? 8 : kStripRows) + row_in_strip();
  float y = gemm.out_scale != nullptr ? gemm.out_scale[int64_t{expert} * gemm.outputs + column] : 1;
  gemm.activation.visit([&](auto activate) { y *= activate(own, next); });
  static_cast<T*>(gemm.out)[slot * gemm.out_stride + column] = static_cast<T>(y);
}

// Where there are too few strips to fill the GPU, the blocks of a cluster share out K. Each sends
// its 16 totals to the first. Only GPUs with clusters are asked for more than one block.
class ClusterSum {
 public:
  // For whole blocks.
  __device__ ClusterSum(uint8_t* header, int blocks, bool first_thread)
      : inbox_(reinterpret_cast<float*>(header)), blocks_(blocks) {
#if __CUDA_ARCH__ >= 900
    if (blocks == 1) return;
    const bool owner = first_thread && rank() == 0;
    if (owner) {
      ptx::init_barrier(barrier(), 1);
      ptx::publish_barriers();
    }
    __syncthreads();
    if (owner) ptx::arrive_expecting(barrier(), blocks * kStripRows * sizeof(float));
    __syncwarp();
    ptx::sync_cluster();
#endif
  }

  __device__ int rank() const { return blockIdx.x & (blocks_ - 1); }

  // For lanes 0 to 15 of one warp. Only the first block gets the sum.
  __device__ float add(float total) const {
#if __CUDA_ARCH__ >= 900
    if (blocks_ == 1) return total;
    const uint32_t to = ptx::shared_address(inbox_ + rank() * kStripRows + threadIdx.x);
    ptx::send(ptx::in_block(to, 0), total, ptx::in_block(barrier(), 0));
    if (rank() > 0) return total;
    ptx::wait_for_phase(barrier(), 0);
    for (int i = 1; i < blocks_; ++i) total += inbox_[i * kStripRows + threadIdx.x];
#endif
    return total;
  }

 private:
  __device__ uint32_t barrier() const {
    return ptx::shared_address(inbox_ + kMostClusterBlocks * kStripRows);
  }

  float* const inbox_;
  const int blocks_;
};

// Blocks are (32, k_warps, top_k), and the grid is (strips x k_blocks, tokens).
template <typename T, typename L, int kBlock>
__global__ void __maxnreg__(kKernel.registers) down(const __grid_constant__ DownParams gemm) {
  extern __shared__ __align__(128) uint8_t shared[];
  const int k_warps = blockDim.y;
  const int warps = k_warps * blockDim.z;
  const int k_warp = __shfl_sync(~0U, threadIdx.y, 0);
  const int choice = __shfl_sync(~0U, threadIdx.z, 0);
  const int warp = k_warp + k_warps * choice;
  const int slot = blockIdx.y * blockDim.z + choice;
  const int strip = blockIdx.x / gemm.k_blocks;
  const int k_part = blockIdx.x % gemm.k_blocks * k_warps + k_warp;
  auto* parts = reinterpret_cast<float*>(shared + kHeaderBytes);

  const int place = gemm.routing.place_of(blockIdx.y, choice);
  const int expert = gemm.routing.expert_in(place);
  StripWarp<T, L, kBlock> work(gemm, static_cast<const T*>(gemm.x) + slot * gemm.x_stride, strip,
                               k_part, gemm.k_blocks * k_warps,
                               ptx::shared_address(parts + warps * kStripRows), warp);
  const bool filled = __any_sync(~0U, expert >= 0);
  RowFinish<L> finish;
  if (filled) {
    work.start_weights(expert);
    finish.load(gemm.weights, expert, strip, k_part == 0);
  }
  const ClusterSum cluster(shared, gemm.k_blocks, threadIdx.x + warp == 0);
  ptx::follow_previous_kernel();

  float part = 0;
  if (filled) {
    work.start_x();
    const float weight =
        place >= 0 ? gemm.routing.routed_weight(place, !gemm.weights_on_input, gemm.sum_scale)
                   : gemm.routing.shared_weight(blockIdx.y);
    const float sum = work.multiply() * sums_factor(gemm.weights.scale_code);
    part = weight * fmaf(sum, finish.scale, finish.bias);
  }
  if (holds_a_row()) parts[warp * kStripRows + row_in_strip()] = part;
  __syncthreads();
  if (warp > 0 || threadIdx.x >= kStripRows) return;

  float total = 0;
#pragma unroll 8
  for (int i = 0; i < warps; ++i) total += parts[i * kStripRows + threadIdx.x];
  total = cluster.add(total);
  if (cluster.rank() > 0) return;
  static_cast<T*>(gemm.out)[blockIdx.y * gemm.out_stride + strip * kStripRows + threadIdx.x] =
      static_cast<T>(total);
}

}  // namespace anyfp4::core::per_slot
