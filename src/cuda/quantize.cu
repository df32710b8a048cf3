// Rounds rows of activations to FP8. A thread takes a chunk at a time: once to find the row's
// largest magnitude, and again, from registers or cache, to round it.

#include "cuda/images.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/math.cuh"
#include "format/fp8.h"

namespace anyfp4::core {
namespace {

template <typename T>
struct alignas(16) ChunkOf {
  ptx::Pair<T> pairs[kChunkColumns / 2];

  // Columns past the row's end, which is a multiple of 16, are zeros. Beside a sort this comes
  // before the wait that clears L1 of stale lines, so it reads L2.
  __device__ void load(const T* row, int first, int columns) {
#pragma unroll
    for (int i = 0; i < kChunkColumns / 8; ++i) {
      const int column = first + 8 * i;
      reinterpret_cast<uint4*>(pairs)[i] =
          column < columns ? __ldcg(reinterpret_cast<const uint4*>(row + column)) : uint4{};
    }
  }

  __device__ float operator[](int column) const {
    return column % 2 == 0 ? pairs[column / 2].x : pairs[column / 2].y;
  }

  // Passes over NaNs.
  __device__ float largest() const {
    ptx::Pair<T> result = ptx::as_pair<T>(0);
#pragma unroll
    for (const ptx::Pair<T> pair : pairs) result = __hmax2(result, __habs2(pair));
    return __hmax(result.x, result.y);
  }
};

// Floats that aren't negative are ordered as their bits are.
__device__ float largest_in_row(float own) {
  __shared__ uint32_t of_warps[kQuantizeThreads / 32];
  uint32_t bits = __reduce_max_sync(~0U, __float_as_uint(own));
  if (blockDim.x > 32) {
    const uint32_t lane = threadIdx.x % 32;
    if (lane == 0) of_warps[threadIdx.x / 32] = bits;
    __syncthreads();
    bits = __reduce_max_sync(~0U, lane < blockDim.x / 32 ? of_warps[lane] : 0);
  }
  return __uint_as_float(bits);
}

// A block has several rows only if each has just one warp.
template <typename T, int kBlock>
__device__ __forceinline__ void quantize_row(const QuantizeStep& step) {
  // The reordering goes through here. Padding puts a warp's eight groups in different banks.
  __shared__ __align__(16) uint8_t groups[kQuantizeThreads / 4][kFp8GroupColumns + 16];
  static_assert(sizeof(groups) <= kQuantizeSharedBytes);
  const int64_t row = blockIdx.x * blockDim.y + threadIdx.y;
  if (row >= (step.tally != nullptr ? read_routing(&step.tally->rows) : step.rows)) return;
  const T* x = static_cast<const T*>(step.x) + row * step.x_stride;
  const auto row_bytes = static_cast<int>(fp8_row_bytes(step.columns));
  const int own = threadIdx.x * kChunkColumns;
  const int stride = blockDim.x * kChunkColumns;

  ChunkOf<T> chunk;
  float largest = 0;
  int first = 0;
  for (; first < row_bytes; first += stride) {
    chunk.load(x, first + own, step.columns);
    largest = fmaxf(largest, chunk.largest());
  }
  largest = largest_in_row(largest);
  const float scale = fp8_scale(largest, step.static_scale);
  const float inverse = __frcp_rn(scale);
  // Rounding saturates, so an infinity has to reach the output through the scale.
  if (threadIdx.x == 0) step.scales[row] = isinf(largest) ? largest : scale;

  const uint32_t lane = threadIdx.x % 32;
  const uint32_t first_group = (threadIdx.y * blockDim.x + threadIdx.x - lane) / 4;
  // Backwards, since the last chunk is still in registers.
  for (first -= stride; first >= 0; first -= stride) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto value = [&](int byte) {
        return chunk[fp8_column(kBlock, i / 2, i % 2, byte)] * inverse;
      };
      *reinterpret_cast<uint32_t*>(
          &groups[first_group + lane / 4][fp8_offset(lane % 4, i / 2, i % 2)]) =
          ptx::round_to_fp8(value(0), value(1), value(2), value(3));
    }
    if (first > 0) chunk.load(x, first - stride + own, step.columns);
    __syncwarp();
#pragma unroll
    for (uint32_t piece = lane; piece < lane + 64; piece += 32) {
      const int column = first + own - lane * kChunkColumns + 16 * piece;
      if (column >= row_bytes) break;
      *reinterpret_cast<uint4*>(step.out + row * row_bytes + column) =
          *reinterpret_cast<const uint4*>(&groups[first_group + piece / 8][piece % 8 * 16]);
    }
    __syncwarp();
  }
}

template <typename T, int kBlock>
__global__ void __launch_bounds__(kQuantizeThreads)
    quantize(const __grid_constant__ QuantizeStep step) {
  if (!step.follows_sort) ptx::follow_previous_kernel();
  quantize_row<T, kBlock>(step);
  if (step.follows_sort) ptx::follow_previous_kernel();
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
