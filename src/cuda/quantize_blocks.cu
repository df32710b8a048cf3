// Rounds rows of activations to NVFP4, MXFP4 or MXFP8, for Blackwell's MMAs. A thread's chunk is
// whole blocks, so only the row's scale needs other threads.

#include "cuda/ptx/grid.cuh"
#include "cuda/stages/elements.cuh"
#include "cuda/stages/scaled_blocks.cuh"
#include "pack/block_order.h"

namespace anyfp4::core {
namespace {

template <InputFormat kInput>
__device__ void store_codes(uint4* to, const float (&values)[kChunkColumns], bool grouped) {
  if constexpr (kInput != InputFormat::kMxfp8) {
    const auto* words = reinterpret_cast<const float(*)[8]>(values);
    *to = {ptx::round_to_fp4(words[0]), ptx::round_to_fp4(words[1]), ptx::round_to_fp4(words[2]),
           ptx::round_to_fp4(words[3])};
  } else if (grouped) {
    store_fp8(to, values, [](int byte) { return byte; });
  } else {
    store_fp8(to, values, [](int byte) { return widened_column(byte); });
  }
}

template <typename T, InputFormat kInput>
__device__ __forceinline__ void quantize_row(const QuantizeStep& step) {
  constexpr int kBlock = block_of(kInput);
  const int64_t row = row_to_quantize(step);
  if (row < 0) return;
  const int slot = step.slot_of_row != nullptr ? read_routing(step.slot_of_row + row) : row;
  const T* x = static_cast<const T*>(step.x) + slot / step.routing.top_k * step.x_stride;
  const int scale_row = step.scale_rows != nullptr ? read_routing(step.scale_rows + row) : row;
  const auto scales_in_row = static_cast<int>(block_scales_in_row(kInput, step.columns));
  uint8_t* out = step.out + row * quantized_row_bytes(kInput, step.columns);

  ChunkOf<T> chunk;
  int first;
  const BlockScaling scaling(kInput, step.static_scale);
  const float widest = scaling.wide(scan_row(step, x, chunk, first));
  if (threadIdx.x == 0) {
    step.scales[row] =
        scaling.row_scale(widest) * (step.weights_on_input ? step.routing.input_weight(slot) : 1);
  }

  for_each_chunk(step, x, chunk, first, [&](int column) {
    if (column >= scales_in_row * kBlock) return;
    const int index = column / kBlock;
    uint8_t* scales = step.block_scales +
                      (step.grouped ? BlackwellLayout::swizzle(scales_in_row, scale_row, index)
                                    : row * scales_in_row + index);
    float values[kChunkColumns];
#pragma unroll
    for (int i = 0; i < kChunkColumns / kBlock; ++i) {
      const float wide = scale_block<kInput>(chunk, i * kBlock, scaling, values);
      scales[i] = scale_byte<kInput>(wide, scaling.power(widest));
    }
    store_codes<kInput>(reinterpret_cast<uint4*>(out + column / 8 * bits_of(kInput)), values,
                        step.grouped);
  });
}

template <typename T, InputFormat kInput>
__global__ void __launch_bounds__(kQuantizeThreads)
    quantize_blocks(const __grid_constant__ QuantizeStep step) {
  if (!step.follows_sort) ptx::follow_previous_kernel();
  quantize_row<T, kInput>(step);
  if (step.follows_sort) ptx::follow_previous_kernel();
}

}  // namespace

const void* quantize_blocks_entry(Dtype dtype, InputFormat format) {
  return visit_block_scaled(format, [&]<InputFormat kInput>() {
    return reinterpret_cast<const void*>(dtype == Dtype::kBf16 ? quantize_blocks<Bf16, kInput>
                                                               : quantize_blocks<Fp16, kInput>);
  });
}

}  // namespace anyfp4::core
