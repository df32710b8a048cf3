// The descriptors of a grouped GEMM, as CUTLASS wants them: an array for each field, with an entry
// for each group. Tokens are its M, and the weights' rows its N.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

#include "families/sm100/steps.h"
#include "pack/block_order.h"

namespace anyfp4::core::sm100 {

using GroupShape = cute::Shape<int, int, int>;  // M, N, K
using RowStride = cute::Stride<int64_t, cute::_1, cute::_0>;

template <InputFormat kInput>
struct Groups {
  using ScaleConfig = cutlass::detail::Sm1xxBlockScaledConfig<block_of(kInput)>;
  using ScaleLayout = typename ScaleConfig::LayoutSF;

  constexpr explicit Groups(const GroupedStep& step) : count(step.gemm.schedule.tile_count) {
    uintptr_t next = round_up(reinterpret_cast<uintptr_t>(step.scratch), kGroupBytes);
    const auto place = [&]<typename... Fields>(Fields*&... arrays) {
      static_assert((round_up(sizeof(Fields), 8) + ...) <= kGroupBytes);
      ((arrays = reinterpret_cast<Fields*>(next), next += count * round_up(sizeof(Fields), 8)),
       ...);
    };
    place(x, x_blocks, x_block_layouts, x_scales, weights, weight_blocks, weight_block_layouts,
          row_scales, bias, input_strides, sums, sums_strides, shapes);
    tensor_maps = reinterpret_cast<void*>(round_up(next, kGroupBytes));
    if (step.gemm.weights.bias == nullptr) bias = nullptr;
  }

  int count;
  GroupShape* shapes;
  RowStride* input_strides;  // of x and the weights alike, in elements

  const uint8_t** x;
  const uint8_t** x_blocks;  // the block scales
  ScaleLayout* x_block_layouts;
  const float** x_scales;

  const uint8_t** weights;
  const uint8_t** weight_blocks;
  ScaleLayout* weight_block_layouts;
  const float** row_scales;
  const float** bias;

  void** sums;
  RowStride* sums_strides;
  void* tensor_maps;
};

}  // namespace anyfp4::core::sm100
