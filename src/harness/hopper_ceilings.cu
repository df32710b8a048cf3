// The ceiling of Hopper's tensor cores, which mma.sync doesn't reach. Built for sm_90a alone.

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace anyfp4::core {
namespace {

constexpr int kWarpgroups = 2;
constexpr int kTokens = 256;
constexpr int kSteps = 1024;

template <typename T>
__global__ void __launch_bounds__(128 * kWarpgroups) multiply(float* memory) {
  // Varied mantissas and signs, as BF16 and as FP8: on zeros a GPU clocks higher.
  const auto operand = [](uint32_t i) { return (i * 2654435761U & 0x87BF87BF) | 0x38003800; };
  __shared__ __align__(1024) uint32_t x[kTokens * 32];
  for (int i = threadIdx.x; i < kTokens * 32; i += blockDim.x) x[i] = operand(i);
  ptx::fence_async_proxy();
  __syncthreads();

  uint32_t a[4];
  for (int i = 0; i < 4; ++i) a[i] = operand(4 * threadIdx.x + i);
  const uint32_t b = ptx::operand_address(ptx::shared_address(x));
  float sums[kTokens / 8][4] = {};
  ptx::pin(a);
  ptx::pin(sums);
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step) {
    ptx::wgmma_fence();
#pragma unroll
    for (int mma = 0; mma < 4; ++mma) ptx::wgmma<T, 256>(sums, a, b + 2 * mma);
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
  }
  ptx::wgmma_wait<0>();
  ptx::pin(sums);
  if (isinf(sums[0][0])) *memory = sums[0][0];
}

}  // namespace

double launch_wgmma(void* memory, int sm_count, bool fp8, void* stream) {
  (fp8 ? multiply<Fp8>
       : multiply<Bf16>)<<<sm_count, 128 * kWarpgroups, 0, static_cast<cudaStream_t>(stream)>>>(
      static_cast<float*>(memory));
  return 2.0 * 64 * kTokens * (fp8 ? 128 : 64) * kSteps * kWarpgroups * sm_count;
}

}  // namespace anyfp4::core
