// The twins of tcgen05.cuh. All of a warpgroup does an MMA's work here, a row to a thread.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tensor_core.h"

namespace anyfp4::core::ptx {
namespace twin_memory {

// An H100 runs fewer blocks at once. An address has its block's number in its top byte. All images
// of a file must have the same variables, but only a build with the twin needs that many.
constexpr int kBlocks = std::min({__CUDA_ARCH_LIST__}) == 900 ? 144 : 1;
static __device__ int taken[kBlocks];
static __device__ uint32_t words[kBlocks][tensor_core::kColumns][tensor_core::kLanes];

__device__ inline uint32_t& at(uint32_t address) {
  const uint32_t lane = address >> 16 & 255;
  const uint32_t column = address & 0xFFFF;
  if (lane / 32 != threadIdx.y % 4 || column >= tensor_core::kColumns) __trap();
  return words[address >> 24][column][lane];
}

}  // namespace twin_memory

#if __CUDA_ARCH__ == 900

__device__ inline void allocate_tensor_memory(uint32_t* address) {
  if (threadIdx.x != 0) return;
  uint32_t own = blockIdx.x % twin_memory::kBlocks;
  while (atomicExch(&twin_memory::taken[own], 1) != 0) own = (own + 1) % twin_memory::kBlocks;
  __threadfence();
  *address = own << 24;
}

__device__ inline void free_tensor_memory(uint32_t address) {
  __threadfence();
  if (threadIdx.x == 0) atomicExch(&twin_memory::taken[address >> 24], 0);
}

__device__ inline void fence_tensor_memory_before() {}
__device__ inline void fence_tensor_memory_after() {}
__device__ inline void wait_for_stored_cells() {}
__device__ inline void wait_for_loaded_cells() {}

__device__ inline void store_cells(uint32_t address, const uint32_t (&v)[8]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    twin_memory::at(address + tensor_core::stored_cell(threadIdx.x, i)) = v[i];
  }
}

__device__ inline void load_cells(float (&a)[4], float (&b)[4], uint32_t address) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    (i < 4 ? a : b)[i % 4] =
        __uint_as_float(twin_memory::at(address + tensor_core::loaded_cell(threadIdx.x, i)));
  }
}

constexpr int kMmaThreads = 128;
__device__ inline bool issues_mmas(int /*warp*/) { return true; }

template <InputFormat kInput, typename T>
__device__ __noinline__ void tensor_mma(uint32_t sums, uint32_t weights, uint32_t weight_scales,
                                        uint32_t x, uint32_t x_scales, uint32_t instruction,
                                        bool add) {
  using tensor_core::address_of;
  const int warp = threadIdx.y % 4;
  const int row = 32 * warp + threadIdx.x;
  const auto scales_of = [&](uint32_t address, int index) {
    if (!is_block_scaled(kInput)) return 0U;
    return twin_memory::at(address + tensor_core::scale_cell(index, warp));
  };
  const auto value = [](uint32_t word, int i) {
    if constexpr (kInput == InputFormat::k16Bit) {
      return half_of<T>(word, i);
    } else {
      return twin::Decoded<kInput>::input(word, i);
    }
  };
  tensor_core::Operand a{.scales = scales_of(weight_scales, row)};
  for (int i = 0; i < 8; ++i) a.words[i] = twin_memory::at(weights + address_of(row, i));
  uint32_t word = 0;
#pragma unroll 1
  for (int token = 0; token < tensor_core::tokens_of(instruction); ++token) {
    // The lanes share out four tokens' words, since racecheck follows every read of each.
    if (token % 4 == 0) {
      const uint32_t plain = 16 * x + 128 * (token + threadIdx.x / 8) + threadIdx.x % 8 * 4;
      word = load_shared<uint32_t>(plain ^ plain / 128 % 8 * 16);
    }
    tensor_core::Operand b{.scales = scales_of(x_scales, token)};
    for (int i = 0; i < 8; ++i) b.words[i] = __shfl_sync(~0U, word, token % 4 * 8 + i);
    uint32_t& sum = twin_memory::at(sums + address_of(row, token));
    sum =
        __float_as_uint(tensor_core::twin_dot<kInput>(add ? __uint_as_float(sum) : 0, a, b, value));
  }
}

__device__ inline void arrive_after_mmas(uint32_t barrier) { arrive(barrier, 1); }

#endif

}  // namespace anyfp4::core::ptx
