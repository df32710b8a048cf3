// Rounds rows of activations to FP8, with one scale to a row.

#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/stages/fp8_groups.cuh"
#include "format/fp8.h"

namespace anyfp4::core {
namespace {

template <typename T, int kBlock>
__device__ __forceinline__ void quantize_row(const QuantizeStep& step) {
  extern __shared__ __align__(16) uint8_t shared[][kFp8GroupsBytes];
  const int64_t row = row_to_quantize(step);
  if (row < 0) return;
  const T* x = static_cast<const T*>(step.x) + row * step.x_stride;
  const auto row_bytes = static_cast<int>(quantized_row_bytes(InputFormat::kFp8, step.columns));
  const int own = threadIdx.x * kChunkColumns;
  const int stride = blockDim.x * kChunkColumns;

  ChunkOf<T> chunk;
  int first;
  const float largest = scan_row(step, x, chunk, first);
  const float scale = fp8_scale(largest, step.static_scale);
  const float inverse = __frcp_rn(scale);
  if (threadIdx.x == 0) step.scales[row] = reported_fp8_scale(largest, scale);

  const Fp8Groups groups(shared[(threadIdx.y * blockDim.x + threadIdx.x) / 32]);
  // Backwards, since the last chunk is still in registers.
  for (; first >= 0; first -= stride) {
    groups.round<kBlock>(chunk, inverse);
    if (first > 0) chunk.load(step, x, first - stride + own);
    groups.store(ptx::offset_by(step.out, row, row_bytes),
                 first + threadIdx.x / 32 * groups.kColumns, row_bytes);
  }
}

__device__ inline uint32_t threads_in_grid() { return gridDim.x * blockDim.y * blockDim.x; }
__device__ inline uint32_t thread_in_grid() {
  return (blockIdx.x * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

// The GEMM's blocks fill their SMs, so they can't send for their weights until these have left.
__device__ inline void prefetch(const HeadStart& start) {
  for (uint32_t i = thread_in_grid(); i < start.runs * start.lines; i += threads_in_grid()) {
    ptx::prefetch_line(ptx::offset_by(start.weights, i / start.lines, start.stride) +
                       i % start.lines * 128);
  }
}

// It waits on memory, so it wants as many threads on an SM as every GPU can hold.
template <typename T, int kBlock>
__global__ void __launch_bounds__(kQuantizeThreads, 3)
    quantize(const __grid_constant__ QuantizeStep step) {
  if (step.head_start.runs > 0) {
    ptx::let_next_kernel_start();
    prefetch(step.head_start);
  }
  if (!step.follows_sort) ptx::follow_previous_kernel();
  for (int i = thread_in_grid(); i < step.zeros; i += threads_in_grid()) {
    step.scales[step.rows + i] = 0;
  }
  quantize_row<T, kBlock>(step);
  // The launch mustn't end before the sort. If all blocks waited, only their first wave would
  // overlap it.
  if (step.follows_sort && blockIdx.x == 0) ptx::follow_previous_kernel();
}

template <typename T>
const void* entry(int block) {
  return reinterpret_cast<const void*>(block == 16 ? quantize<T, 16> : quantize<T, 32>);
}

}  // namespace

const void* quantize_entry(Dtype dtype, int block) {
  return dtype == Dtype::kBf16 ? entry<Bf16>(block) : entry<Fp16>(block);
}

}  // namespace anyfp4::core
