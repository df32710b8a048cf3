// Turns the sort's tiles into the descriptors of a grouped GEMM. Spare groups have no tokens.

#include "cuda/ptx/grid.cuh"
#include "families/sm100/groups.cuh"
#include "families/sm100/steps.h"

namespace anyfp4::core::sm100 {

template <InputFormat kInput>
__global__ void describe(const __grid_constant__ GroupedStep step) {
  ptx::follow_previous_kernel();
  const GemmStep& gemm = step.gemm;
  const int group = blockIdx.x;
  const TokenTile tile = gemm.tile(group);
  const int64_t first_scales = first_scale_row(group, tile.first);
  for (int i = threadIdx.x; step.scale_rows != nullptr && i < tile.count; i += kDescribeThreads) {
    step.scale_rows[tile.first + i] = first_scales + i;
  }
  // CUTLASS's epilogue wants a scale for each row.
  const Packed& weights = gemm.weights;
  const int64_t first_row = weights.row_index(tile.expert, 0);
  const float* row_scales = weights.row_scale<BlackwellLayout>(tile.expert, 0);
  if (weights.has_expert_scales<BlackwellLayout>()) {
    float* repeated = step.row_scales + weights.row_index(group, 0);
    const int rows = tile.count > 0 ? weights.geometry.rows : 0;
    const float scale = *row_scales;
    for (int i = threadIdx.x; i < rows; i += kDescribeThreads) repeated[i] = scale;
    row_scales = repeated;
  }
  if (threadIdx.x > 0) return;

  // Both operands have zeros up to a whole K, and rows of the output are whole pieces of 16 bytes.
  const int columns = weights.geometry.columns;
  const GroupShape shape{tile.count, round_up(gemm.rows(), 8), columns};
  using Scales = typename Groups<kInput>::ScaleConfig;
  const Groups<kInput> groups(step);
  groups.shapes[group] = shape;
  groups.input_strides[group] = {columns, {}, {}};

  groups.x[group] = static_cast<const uint8_t*>(gemm.x) + tile.first * gemm.x_stride;
  groups.x_blocks[group] =
      step.x_block_scales + first_scales * block_scales_in_row(kInput, columns);
  groups.x_block_layouts[group] = Scales::tile_atom_to_shape_SFA(shape);
  groups.x_scales[group] = gemm.x_scales + tile.first;

  groups.weights[group] = weights.expert_data(tile.expert);
  groups.weight_blocks[group] = weights.expert_block_scales(tile.expert);
  groups.weight_block_layouts[group] = Scales::tile_atom_to_shape_SFB(shape);
  groups.row_scales[group] = row_scales;
  if (groups.bias != nullptr) groups.bias[group] = weights.bias + first_row;

  groups.sums[group] = static_cast<uint16_t*>(step.sums) + tile.first * step.sums_stride;
  groups.sums_strides[group] = {step.sums_stride, {}, {}};
}

const void* describe_entry(InputFormat format) {
  return visit_block_scaled(format, [&]<InputFormat kInput>() {
    return reinterpret_cast<const void*>(describe<kInput>);
  });
}

}  // namespace anyfp4::core::sm100
