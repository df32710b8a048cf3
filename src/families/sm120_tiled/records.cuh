// Rounds activations into records: a layer's input in a launch of its own, and an MoE's
// intermediate in jobs.
#pragma once

#include "cuda/jobs/params.h"
#include "cuda/jobs/row_pieces.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/stages/scaled_blocks.cuh"
#include "pack/record_order.h"

namespace anyfp4::core::sm120_tiled {

template <InputFormat kInput>
__device__ inline int padded_chunks(uint32_t columns) {
  return round_up(columns, uint32_t{record_columns(kInput)}) / kChunkColumns;
}

template <InputFormat kInput, typename T>
__device__ inline void store_chunk(const ChunkOf<T>& chunk, uint32_t index, float row_inverse,
                                   uint8_t* row) {
  constexpr int kBlock = block_of(kInput);
  constexpr int kBlocks = kChunkColumns / kBlock;
  constexpr int kChunks = record_columns(kInput) / kChunkColumns;
  uint8_t* const record = row + index / kChunks * kRecordBytes;
  float values[kChunkColumns];
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const int place = place_of_block(kInput, index % kChunks * kBlocks + block);
    record[record_scale_offset(kInput, place)] =
        scale_block<kInput>(chunk, block * kBlock, row_inverse, values);
    uint8_t* const to = record + place * (kBlock / 8 * bits_of(kInput));
    const auto word = [&](int i) {
      float eight[8];
#pragma unroll
      for (int j = 0; j < 8; ++j)
        eight[j] = values[record_column(kInput, block * kBlock + 8 * i + j)];
      return ptx::round_to_fp4(eight);
    };
    if constexpr (kInput == InputFormat::kNvfp4) {
      *reinterpret_cast<uint2*>(to) = {word(0), word(1)};
    } else if constexpr (kInput == InputFormat::kMxfp4) {
      *reinterpret_cast<uint4*>(to) = {word(0), word(1), word(2), word(3)};
    } else {
      store_fp8(reinterpret_cast<uint4*>(to), values,
                [](int byte) { return record_column(kInput, byte); });
    }
  }
}

template <typename T, InputFormat kInput>
__global__ void __launch_bounds__(kQuantizeThreads)
    quantize_records(const __grid_constant__ QuantizeStep step) {
  if (!step.follows_sort) ptx::follow_previous_kernel();
  if (const int64_t row = row_to_quantize(step); row >= 0) {
    const T* x = static_cast<const T*>(step.x) + row * step.x_stride;
    ChunkOf<T> chunk;
    int first;
    const float largest = scan_row(step, x, chunk, first);
    const float scale = row_scale(kInput, largest, step.static_scale);
    if (threadIdx.x == 0) step.scales[row] = reported_row_scale(largest, scale);
    uint8_t* const out = step.out + row * record_row_bytes(kInput, step.columns);
    for_each_chunk(step, x, chunk, first, [&](int column) {
      const int index = column / kChunkColumns;
      if (index >= padded_chunks<kInput>(step.columns)) return;
      store_chunk<kInput>(chunk, index, __frcp_rn(scale), out);
    });
  }
  if (step.follows_sort) ptx::follow_previous_kernel();
}

// For a warp. `row` is a copy in shared memory, so the records can take the original's place.
template <typename T, InputFormat kInput, int kBatch>
__device__ inline void round_row(const jobs::Quantizing& step, uint32_t index, uint32_t row,
                                 uint32_t zeros) {
  const float largest = jobs::largest_in_row<T, kBatch>(row, step.row_bytes, zeros);
  const float scale = row_scale(kInput, largest, step.static_scale);
  const float inverse = __frcp_rn(scale);
  if (threadIdx.x == 0) step.scales[index] = reported_row_scale(largest, scale);

  uint8_t* const out = ptx::offset_by(step.rows, index, step.row_bytes);
  const uint32_t columns = step.row_bytes / 2;
#pragma unroll 1
  for (uint32_t own = threadIdx.x; own < padded_chunks<kInput>(columns); own += 32) {
    ChunkOf<T> chunk;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t at = own * sizeof(chunk) + 16 * i;
      reinterpret_cast<uint4*>(chunk.pairs)[i] =
          ptx::load_shared<uint4>(at < step.row_bytes ? row + at : zeros);
    }
    store_chunk<kInput>(chunk, own, inverse, out);
  }

  // The rest is dead, and would cost its writing to memory.
  const auto start = reinterpret_cast<uintptr_t>(out);
  ptx::discard_whole_lines(start + record_row_bytes(kInput, columns), start + step.row_bytes);
}

}  // namespace anyfp4::core::sm120_tiled
