// The kernels behind `bench`'s floor. Each stores a result only if it takes a value that it won't,
// which keeps the compiler from dropping the work.

#include "cuda/ptx/math.cuh"

namespace anyfp4::core {
namespace {

constexpr int kThreads = 512;
constexpr int kRounds = 4096;
constexpr int kChains = 8;

__global__ void read_all(uint4* memory, int64_t count) {
  uint32_t bits = 0;
#pragma unroll 8
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    const uint4 v = __ldg(memory + i);
    bits |= v.x | v.y | v.z | v.w;
  }
  if (bits == ~0U) memory->x = bits;
}

__global__ void multiply(float* memory) {
  // Varied mantissas and signs: on zeros a GPU draws less power and clocks higher.
  const auto operand = [](uint32_t i) {
    return ((threadIdx.x * 8 + i) * 2654435761U & 0x807F807F) | 0x3F003F00;
  };
  const uint32_t a[4] = {operand(0), operand(1), operand(2), operand(3)};
  float sums[kChains][4] = {};
  for (int round = 0; round < kRounds; ++round) {
#pragma unroll
    for (int i = 0; i < kChains; ++i) ptx::mma<Bf16>(sums[i], a, operand(4 + i), operand(5 + i));
  }
  float total = 0;
  for (const auto& chain : sums) total += chain[0] + chain[1] + chain[2] + chain[3];
  if (isinf(total)) *memory = total;
}

}  // namespace

void launch_read(void* memory, int64_t bytes, int sm_count, void* stream) {
  read_all<<<16 * sm_count, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
      static_cast<uint4*>(memory), bytes / 16);
}

double launch_mma(void* memory, int sm_count, void* stream) {
  multiply<<<sm_count, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
      static_cast<float*>(memory));
  return 2.0 * 16 * 8 * 16 * kChains * kRounds * (kThreads / 32) * sm_count;
}

}  // namespace anyfp4::core
