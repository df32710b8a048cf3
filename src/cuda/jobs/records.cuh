// Rounds activations into records: a layer's input in a launch of its own, and an MoE's
// intermediate in jobs.
#pragma once

#include "cuda/jobs/params.h"
#include "cuda/jobs/row_pieces.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/stages/scaled_blocks.cuh"

namespace anyfp4::core::jobs {

template <InputFormat kInput, Layout kLayout>
struct RecordWriter {
  static constexpr Records kRecords{kInput, kLayout};
  static constexpr int kChunks = kRecords.columns() / kChunkColumns;
  static constexpr int kBytes = kRecords.bytes();

  __device__ static uint32_t records_in(uint32_t columns) {
    return ceil_div(columns, uint32_t{kChunks * kChunkColumns});
  }

  template <typename T>
  __device__ static void store(const ChunkOf<T>& chunk, uint32_t index, float row_inverse,
                               uint8_t* row) {
    constexpr Records kForm = kRecords;
    constexpr int kBlock = block_of(kInput);
    constexpr int kBlocks = kChunkColumns / kBlock;
    uint8_t* const record = row + index / kChunks * kBytes;
    float values[kChunkColumns];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int place = kForm.place_of_block(index % kChunks * kBlocks + block);
      record[kForm.scale_offset(place)] =
          scale_block<kInput>(chunk, block * kBlock, row_inverse, values);
      uint8_t* const to = record + place * (kBlock / 8 * bits_of(kInput));
      const auto word = [&](int i) {
        float eight[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) eight[j] = values[kForm.column_at(block * kBlock + 8 * i + j)];
        return ptx::round_to_fp4(eight);
      };
      if constexpr (kInput == InputFormat::kNvfp4) {
        *reinterpret_cast<uint2*>(to) = {word(0), word(1)};
      } else if constexpr (kInput == InputFormat::kMxfp4) {
        *reinterpret_cast<uint4*>(to) = {word(0), word(1), word(2), word(3)};
      } else {
        store_fp8(reinterpret_cast<uint4*>(to), values,
                  [&](int byte) { return kForm.column_at(byte); });
      }
    }
  }

  // A Consumer's. `row` is a copy in shared memory, so the records can take the original's place.
  static constexpr int kMostPieces = 2;
  template <typename T, int kBatch>
  __device__ static void round_row(const Quantizing& step, uint32_t index, uint32_t row,
                                   uint32_t zeros) {
    const float largest = largest_in_row<T, kBatch>(row, step.row_bytes, zeros);
    const float scale = row_scale(kInput, largest, step.static_scale);
    const float inverse = __frcp_rn(scale);
    if (threadIdx.x == 0) step.scales[index] = reported_row_scale(largest, scale);

    uint8_t* const out = ptx::offset_by(step.rows, index, step.row_bytes);
    const uint32_t records = records_in(step.row_bytes / 2);
#pragma unroll 1
    for (uint32_t own = threadIdx.x; own < records * kChunks; own += 32) {
      ChunkOf<T> chunk;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t at = own * sizeof(chunk) + 16 * i;
        reinterpret_cast<uint4*>(chunk.pairs)[i] =
            ptx::load_shared<uint4>(at < step.row_bytes ? row + at : zeros);
      }
      store(chunk, own, inverse, out);
    }

    // The rest is dead, and would cost its writing to memory.
    const auto start = reinterpret_cast<uintptr_t>(out);
    ptx::discard_whole_lines(start + records * kBytes, start + step.row_bytes);
  }
};

template <typename T, InputFormat kInput, Layout kLayout>
__global__ void __launch_bounds__(kQuantizeThreads)
    quantize_records(const __grid_constant__ QuantizeStep step) {
  using Writer = RecordWriter<kInput, kLayout>;
  if (!step.follows_sort) ptx::follow_previous_kernel();
  if (const int64_t row = row_to_quantize(step); row >= 0) {
    const T* x = static_cast<const T*>(step.x) + row * step.x_stride;
    ChunkOf<T> chunk;
    int first;
    const float largest = scan_row(step, x, chunk, first);
    const float scale = row_scale(kInput, largest, step.static_scale);
    const float inverse = __frcp_rn(scale);
    if (threadIdx.x == 0) step.scales[row] = reported_row_scale(largest, scale);
    const uint32_t records = Writer::records_in(step.columns);
    uint8_t* const out = step.out + row * records * Writer::kBytes;
    for_each_chunk(step, x, chunk, first, [&](uint32_t column) {
      const uint32_t index = column / kChunkColumns;
      if (index < records * Writer::kChunks) Writer::store(chunk, index, inverse, out);
    });
  }
  if (step.follows_sort) ptx::follow_previous_kernel();
}

template <Layout kLayout>
const void* records_entry(InputFormat format, Dtype dtype) {
  return visit_block_scaled(format, [&]<InputFormat kInput>() {
    return reinterpret_cast<const void*>(dtype == Dtype::kBf16
                                             ? quantize_records<Bf16, kInput, kLayout>
                                             : quantize_records<Fp16, kInput, kLayout>);
  });
}

}  // namespace anyfp4::core::jobs
