// The passes over whole rows that stand before and after the GEMMs.

#include "cuda/entry_points.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/stages/elements.cuh"

namespace anyfp4::core {
namespace {

template <typename T>
__global__ void scale_input(const __grid_constant__ InputStep step) {
  ptx::follow_previous_kernel();
  const T* x = static_cast<const T*>(step.x) + blockIdx.x * step.x_stride;
  T* out = static_cast<T*>(step.out) + int64_t{blockIdx.x} * step.columns;
  for (int column = 4 * threadIdx.x; column < step.columns; column += 4 * kInputThreads) {
    Quad y = load_quad(step.scale + column);
#pragma unroll
    for (int i = 0; i < 4; ++i) y[i] *= static_cast<float>(x[column + i]);
    store_quad(out + column, y);
  }
}

// All that is older than the sort has ended, so neither this nor the next kernel needs to wait for
// it yet. One block does in the end, so that a wait for this kernel covers the sort too.
__global__ void __launch_bounds__(kClearThreads)
    clear_output(const __grid_constant__ SumStep step) {
  ptx::let_next_kernel_start();
  for (int token = blockIdx.x; token < step.tokens; token += gridDim.x) {
    auto* row = reinterpret_cast<uint4*>(static_cast<Bf16*>(step.out) + token * step.out_stride);
    for (int piece = threadIdx.x; piece < step.columns / 8; piece += kClearThreads) row[piece] = {};
  }
  if (blockIdx.x == 0) ptx::wait_for_previous_kernel();
}

// Nothing reads a row again, and L2 would otherwise write it to memory, in among the next layer's
// reads. Eight lanes have read each line, and they share out the rows of lanes `first` and on.
template <int kRows>
__device__ inline void discard_rows(const void* own, uint32_t row_bytes, int row, int first,
                                    bool enabled) {
  const uint8_t* line = static_cast<const uint8_t*>(own) - threadIdx.x % 8 * 16;
  __syncwarp();
#pragma unroll
  for (int done = 0; done < kRows; done += 8) {
    const int j = done + threadIdx.x % 8;
    const int row_j = __shfl_sync(~0U, row, first + j);
    if (enabled && j < kRows && first + j < 32 && row_j >= 0) {
      ptx::discard_line(ptx::offset_by(line, row_j, row_bytes));
    }
  }
}

// Unless it is told how many blocks to an SM are enough, ptxas saves registers by making each load
// wait for the one before.
constexpr int blocks_to_an_sm(int batch) { return batch == 4 ? 12 : 64 / batch; }

// A lane looks up one slot in 32 for its warp. Routing and the sort are older than the down GEMM,
// so the first look-up overlaps it.
template <typename T, Partials kForm, int kBatch>
__global__ void __launch_bounds__(kSumThreads, blocks_to_an_sm(kBatch))
    sum_slots(const __grid_constant__ SumStep step) {
  constexpr int kColumns = sum_columns(kForm) / kSumThreads;
  using Partial = std::conditional_t<kForm == Partials::kBf16, Bf16, float>;
  const Routing& routing = step.routing;
  const int first_slot = blockIdx.x * routing.top_k;
  int column = (blockIdx.y + blockIdx.z * gridDim.y) * sum_columns(kForm) + kColumns * threadIdx.x;
  const Partial* partials = static_cast<const Partial*>(step.partials) + column;
  const uint32_t row_bytes = step.columns * sizeof(Partial);
  const bool whole_lines = (reinterpret_cast<uintptr_t>(step.partials) | row_bytes) % 128 == 0;
  Quad totals[kColumns / 4] = {};
  for (int first = 0; first < routing.top_k; first += 32) {
    const int choice = first + threadIdx.x % 32;
    const int slot = first_slot + min(choice, routing.top_k - 1);
    const int row = choice < routing.top_k ? step.row(slot) : -1;
    const float given = routing.output_weight(slot, step.weighted, step.scale);
    const float weight = row >= 0 ? given : 0;
    ptx::follow_previous_kernel();

    for (int lane = 0; lane < min(routing.top_k - first, 32); lane += kBatch) {
      uint4 loaded[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const int row_j = __shfl_sync(~0U, row, lane + j);
        const Partial* from = ptx::offset_by(partials, row_j, row_bytes);
        loaded[j] = row_j >= 0 && lane + j < 32 && column < step.columns
                        ? __ldcs(reinterpret_cast<const uint4*>(from))
                        : uint4{};
      }
      __syncwarp();  // Keeps the loads together.
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const float weight_j = lane + j < 32 ? __shfl_sync(~0U, weight, lane + j) : 0;
        const auto* values = reinterpret_cast<const Partial*>(&loaded[j]);
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          totals[i / 4][i % 4] =
              fmaf(weight_j, static_cast<float>(values[i]), totals[i / 4][i % 4]);
        }
      }
      if (whole_lines) discard_rows<kBatch>(partials, row_bytes, row, lane, column < step.columns);
    }
  }
  if constexpr (kForm == Partials::kPairedFp32) {
    // Lanes 0 and 1 have columns (0, 8, 1, 9) and (2, 10, 3, 11), and trade for 0 to 3 and 8 to 11.
    const bool odd = threadIdx.x % 2 == 1;
    const Quad own = totals[0];
    const float a = __shfl_xor_sync(~0U, odd ? own[0] : own[1], 1);
    const float b = __shfl_xor_sync(~0U, odd ? own[2] : own[3], 1);
    totals[0] = odd ? Quad{a, b, own[1], own[3]} : Quad{own[0], own[2], a, b};
    column = column / 16 * 16 + (odd ? 8 : 0) + threadIdx.x / 2 % 2 * 4;
  }
  T* out = static_cast<T*>(step.out) + blockIdx.x * step.out_stride + column;
  int room = step.columns - column;
  if constexpr (kColumns == 8) {
    // Two stores would each send half of every sector.
    if (room >= 8 && reinterpret_cast<uintptr_t>(out) % 16 == 0) {
      const auto pair = [&](int i) {
        return ptx::round_pair<T>(totals[i / 2][i % 2 * 2], totals[i / 2][i % 2 * 2 + 1]);
      };
      const uint4 pairs{pair(0), pair(1), pair(2), pair(3)};
      auto* const to = reinterpret_cast<uint4*>(out);
      if (step.outgrows_l2) return __stcs(to, pairs);
      *to = pairs;
      return;
    }
  }
#pragma unroll
  for (const Quad& total : totals) {
    store_some(out, total, takes_quads(out, step.out_stride, room), room);
    out += 4;
    room -= 4;
  }
}

template <typename T, int kBatch>
const void* sum_entry_of(Partials form) {
  return reinterpret_cast<const void*>(
      form == Partials::kFp32   ? sum_slots<T, Partials::kFp32, kBatch>
      : form == Partials::kBf16 ? sum_slots<T, Partials::kBf16, kBatch>
                                : sum_slots<T, Partials::kPairedFp32, kBatch>);
}

template <typename T>
const void* sum_entry_of(Partials form, int top_k) {
  if (top_k <= kSumBatches[0]) return sum_entry_of<T, kSumBatches[0]>(form);
  if (top_k <= kSumBatches[1]) return sum_entry_of<T, kSumBatches[1]>(form);
  return sum_entry_of<T, kSumBatches[2]>(form);
}

}  // namespace

const void* input_entry(Dtype dtype) {
  return reinterpret_cast<const void*>(dtype == Dtype::kBf16 ? scale_input<Bf16>
                                                             : scale_input<Fp16>);
}

const void* clear_entry() { return reinterpret_cast<const void*>(clear_output); }

const void* sum_entry(Dtype dtype, Partials form, int top_k) {
  return dtype == Dtype::kBf16 ? sum_entry_of<Bf16>(form, top_k) : sum_entry_of<Fp16>(form, top_k);
}

}  // namespace anyfp4::core
