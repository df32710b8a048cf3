// A plain kernel that takes the grouped GEMM's place on an H100, so that all the steps around it
// are tested. It knows nothing but the descriptors, and finds scales through their CuTe layouts.
// Only a build with the tests has it.

#include <cuda_bf16.h>

#include "cuda/twin.h"
#include "families/sm100/groups.cuh"
#include "families/sm100/steps.h"

namespace anyfp4::core::sm100 {

// What TMA demands, and CUTLASS can't check of shapes that are on the device.
template <InputFormat kInput>
__device__ bool is_aligned(const Groups<kInput>& groups, int group) {
  const auto address = [&](auto* pointers) { return reinterpret_cast<uintptr_t>(pointers[group]); };
  const auto [tokens, rows, columns] = groups.shapes[group];
  return (address(groups.x) | address(groups.x_blocks) | address(groups.weight_blocks) |
          address(groups.row_scales) | address(groups.sums)) %
                 16 ==
             0 &&
         address(groups.weights) % (kInput == InputFormat::kMxfp8 ? 32 : 16) == 0 &&
         (columns | cute::get<0>(groups.input_strides[group])) % 128 == 0 &&
         (rows | cute::get<0>(groups.sums_strides[group])) % 8 == 0;
}

// Of 32 columns of a row of weights and a row of x, from a whole block's start.
template <InputFormat kInput, typename Scale>
__device__ float dot_chunk(const uint4* weights, const uint4* x, Scale scale_at) {
  using Codes = twin::Decoded<InputFormat::kMxfp4>;
  using Inputs = twin::Decoded<kInput>;
  const uint4 w = *weights;
  const uint4 low = x[0];
  const uint4 high = x[Inputs::kFp8 ? 1 : 0];
  const uint32_t codes[] = {w.x, w.y, w.z, w.w};
  const uint32_t inputs[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  double total = 0;
#pragma unroll
  for (int first = 0; first < kChunkColumns; first += block_of(kInput)) {
    float sum = 0;
#pragma unroll
    for (int k = first; k < first + block_of(kInput); ++k) {
      sum += Codes::weight(codes[k / 8], k % 8) *
             Inputs::input(inputs[k / Inputs::kElements], k % Inputs::kElements);
    }
    total += sum * scale_at(first);
  }
  return static_cast<float>(total);
}

template <InputFormat kInput>
__global__ void stand_in(const __grid_constant__ GroupedStep step) {
  const Groups<kInput> groups(step);
  const int group = blockIdx.y + blockIdx.z * gridDim.y;
  if (group >= groups.count) return;
  if (!is_aligned(groups, group)) __trap();
  const auto [tokens, rows, columns] = groups.shapes[group];
  const int64_t stride = cute::get<0>(groups.input_strides[group]);
  const auto x_layout = groups.x_block_layouts[group];
  const auto weight_layout = groups.weight_block_layouts[group];
  for (int64_t i = blockIdx.x * kStandInThreads + threadIdx.x; i < int64_t{tokens} * rows;
       i += gridDim.x * kStandInThreads) {
    const int token = i / rows;
    const int row = i % rows;
    const auto* weights = reinterpret_cast<const uint4*>(groups.weights[group] + row * stride / 2);
    const auto* x =
        reinterpret_cast<const uint4*>(groups.x[group] + token * stride / 8 * bits_of(kInput));
    float sum = 0;
    for (int chunk = 0; chunk < columns / kChunkColumns; ++chunk) {
      sum += dot_chunk<kInput>(weights + chunk, x + chunk * bits_of(kInput) / 4, [&](int first) {
        const int k = chunk * kChunkColumns + first;
        using Values = twin::Decoded<kInput>;
        return Values::scale(groups.x_blocks[group][x_layout(token, k, 0)], 0) *
               Values::scale(groups.weight_blocks[group][weight_layout(row, k, 0)], 0);
      });
    }
    auto* out = static_cast<__nv_bfloat16*>(groups.sums[group]);
    out[token * cute::get<0>(groups.sums_strides[group]) + row] =
        fmaf(sum * groups.x_scales[group][token], groups.row_scales[group][row],
             groups.bias != nullptr ? groups.bias[group][row] : 0);
  }
}

const void* stand_in_entry(InputFormat format) {
  return visit_block_scaled(format, [&]<InputFormat kInput>() {
    return reinterpret_cast<const void*>(stand_in<kInput>);
  });
}

}  // namespace anyfp4::core::sm100
