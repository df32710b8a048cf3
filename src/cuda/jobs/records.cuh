// Rounds activations into records. A layer's input takes a launch of its own.
//
// An MoE's intermediate takes two steps, since no up job has a whole row. Their epilogues write the
// codes, and put the wide scales of format/block_scaled.h in an array apart. A job between the
// GEMMs reads only those, and gives each row its scale and each record its bytes.
#pragma once

#include "cuda/jobs/shared.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/hinted_stores.cuh"
#include "cuda/stages/scaled_blocks.cuh"
#include "cuda/tensor_map.h"

namespace anyfp4::core::jobs {

template <InputFormat kInput, Layout kLayout>
class RecordWriter {
  static constexpr Records kRecords{kInput, kLayout};
  static constexpr int kBlock = block_of(kInput);
  static constexpr int kBlocks = kChunkColumns / kBlock;  // of a chunk
  static constexpr int kBlockBytes = kBlock / 8 * bits_of(kInput);

 public:
  static constexpr int kChunks = kRecords.columns() / kChunkColumns;
  static constexpr int kBytes = kRecords.bytes();

  // The whole of a chunk, where the row's power is known.
  template <typename T>
  __device__ static void store(const ChunkOf<T>& chunk, uint32_t index, const BlockScaling& scaling,
                               float power, uint8_t* row) {
    constexpr Records kForm = kRecords;
    store_codes(chunk, index, scaling, row, kEvictNormally,
                [&](int /*block*/, int place, float wide) {
                  row[index / kChunks * kBytes + kForm.scale_offset(place)] =
                      scale_byte<kInput>(wide, power);
                });
  }

  // For an up job. Whoever has a row's last chunk also pads its record.
  template <typename T>
  __device__ static void start_chunk(const Quantizing& step, uint32_t row, uint32_t column,
                                     uint32_t columns, const ChunkOf<T>& chunk) {
    const BlockScaling scaling(kInput, step.scaling);
    uint8_t* const records = ptx::offset_by(step.records, row, step.record_count * kBytes);
    auto* const wides = reinterpret_cast<uint32_t*>(ptx::offset_by(step.rows, row, step.row_bytes));
    uint32_t index = column / kChunkColumns;
    // BF16 holds a wide scale, so a word has a chunk's one or two.
    uint32_t pair = 0;
    store_codes(chunk, index, scaling, records, step.cache_policy,
                [&](int block, int /*place*/, float wide) {
                  pair |= __float_as_uint(wide) >> 16 << 16 * block;
                });
    ptx::store_hinted(wides + index, pair, step.cache_policy);
    if (column + kChunkColumns < columns) return;
#pragma unroll 1
    while (++index % kChunks != 0) {
      store_zeros(index, records);
      wides[index] = 0;
    }
  }

  // A Consumer's Quantizer. Most rows have only a few records, so a warp takes four at once.
  template <typename Config, typename StageRing>
  __device__ __forceinline__ static void run(const Params& params, const Shared<Config>& shared,
                                             const Job<Config>& job, int warp, StageRing& ring) {
    constexpr int kRowsAtOnce = Config::kDesign.kernel.warps() * 32 / kLanes;
    const Quantizing& step = params.quantizing;
    const int first = uniform(job.first);
    const int end = first + uniform(job.tokens);
    int next = first;
    for_each_stage<Config>(ring, uniform(job.steps), [&](uint32_t stage) {
      const int rows = min(step.stage_rows, end - next);
#pragma unroll 1
      for (int row = warp * 32 / kLanes; row < rows; row += kRowsAtOnce) {
        const int own = row + threadIdx.x / kLanes;
        finish_row(step, next + own, shared.rows_to_quantize(stage) + own * step.row_bytes,
                   own < rows ? step.record_count : 0);
      }
      next += rows;
    });
    // The wide scales are dead, and would cost their writing to memory.
    const auto at = [&](int row) {
      return reinterpret_cast<uintptr_t>(ptx::offset_by(step.rows, row, step.row_bytes));
    };
    if (warp == 0) ptx::discard_whole_lines(at(first), at(end));
  }

 private:
  static constexpr int kLanes = 8;  // to a row that is being finished

  struct alignas(std::min(4 * kChunks, 16)) Wides {
    __device__ float operator[](int block) const {
      return ptx::half_of<Bf16>(pairs[block / kBlocks], block % kBlocks);
    }

    uint32_t pairs[kChunks];
  };

  // In its record, of a block of the row's chunk `index`.
  __device__ static int place_of(uint32_t index, int block) {
    constexpr Records kForm = kRecords;
    return kForm.place_of_block(index % kChunks * kBlocks + block);
  }

  __device__ static uint8_t* codes_of(uint8_t* row, uint32_t index, int block) {
    return row + index / kChunks * kBytes + place_of(index, block) * kBlockBytes;
  }

  // Calls keep(block, its place in the record, its wide scale) for each of the chunk's.
  template <typename T, typename Keep>
  __device__ static void store_codes(const ChunkOf<T>& chunk, uint32_t index,
                                     const BlockScaling& scaling, uint8_t* row, uint64_t policy,
                                     Keep keep) {
    constexpr Records kForm = kRecords;
    float values[kChunkColumns];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      keep(block, place_of(index, block),
           scale_block<kInput>(chunk, block * kBlock, scaling, values));
      uint8_t* const to = codes_of(row, index, block);
      const auto word = [&](int i) {
        float eight[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) eight[j] = values[kForm.column_at(block * kBlock + 8 * i + j)];
        return ptx::round_to_fp4(eight);
      };
      if constexpr (kInput == InputFormat::kNvfp4) {
        ptx::store_hinted(to, uint2{word(0), word(1)}, policy);
      } else if constexpr (kInput == InputFormat::kMxfp4) {
        ptx::store_hinted(to, uint4{word(0), word(1), word(2), word(3)}, policy);
      } else {
        uint4 halves[2];
        store_fp8(halves, values, [&](int byte) { return kForm.column_at(byte); });
        ptx::store_hinted(to, halves[0], policy);
        ptx::store_hinted(to + 16, halves[1], policy);
      }
    }
  }

  __device__ static void store_zeros(uint32_t index, uint8_t* row) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      auto* const to = reinterpret_cast<uint2*>(codes_of(row, index, block));
#pragma unroll
      for (int i = 0; i < kBlockBytes / 8; ++i) to[i] = {};
    }
  }

  // For a whole warp. `from` has the row's wide scales. A record's padding is written too, or L2
  // would fetch it from memory to complete the sector.
  __device__ static void finish_row(const Quantizing& step, uint32_t row, uint32_t from,
                                    uint32_t records) {
    constexpr Records kForm = kRecords;
    const auto for_each_record = [&](auto visit) {
#pragma unroll 1
      for (uint32_t record = threadIdx.x % kLanes; record < records; record += kLanes) {
        visit(record, ptx::load_shared<Wides>(from + record * sizeof(Wides)));
      }
    };
    // Magnitudes are ordered as their bits are, with NaNs last.
    uint32_t pair = 0;
    for_each_record([&](uint32_t /*record*/, const Wides& wides) {
#pragma unroll
      for (const uint32_t own : wides.pairs) pair = __vmaxu2(pair, own);
    });
    uint32_t bits = max(pair << 16, pair & 0xFFFF0000);
#pragma unroll
    for (int lanes = 1; lanes < kLanes; lanes *= 2)
      bits = max(bits, __shfl_xor_sync(~0U, bits, lanes));

    const BlockScaling scaling(kInput, step.scaling);
    const float widest = __uint_as_float(bits);
    const float power = scaling.power(widest);
    if (records > 0 && threadIdx.x % kLanes == 0) step.scales[row] = scaling.row_scale(widest);
    uint8_t* const out = ptx::offset_by(step.records, row, records * kBytes) + kForm.code_bytes();
    for_each_record([&](uint32_t record, const Wides& wides) {
      uint32_t words[4] = {};
#pragma unroll
      for (int block = 0; block < kChunks * kBlocks; ++block) {
        const int at = kForm.scale_offset(kForm.place_of_block(block)) - kForm.code_bytes();
        words[at / 4] |= scale_byte<kInput>(wides[block], power) << at % 4 * 8;
      }
      ptx::store_hinted(out + record * kBytes, uint4{words[0], words[1], words[2], words[3]},
                        step.cache_policy);
    });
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
    const BlockScaling scaling(kInput, step.static_scale);
    const float widest = scaling.wide(scan_row(step, x, chunk, first));
    if (threadIdx.x == 0) step.scales[row] = scaling.row_scale(widest);
    const uint32_t records = ceil_div(step.columns, Writer::kChunks * kChunkColumns);
    uint8_t* const out = step.out + row * records * Writer::kBytes;
    for_each_chunk(step, x, chunk, first, [&](uint32_t column) {
      const uint32_t index = column / kChunkColumns;
      if (index < records * Writer::kChunks) {
        Writer::store(chunk, index, scaling, scaling.power(widest), out);
      }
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
