// Rounds activations into records. A layer's input takes a launch of its own.
//
// An MoE's intermediate is rounded by the up jobs' epilogues. In NVFP4 that takes a second step,
// since none of them has a whole row. They put the wide scales of format/block_scaled.h in an array
// apart. A job between the GEMMs reads only those, and gives each row its scale and each record its
// bytes.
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
  static constexpr int kCodeBytes = kRecords.code_bytes();
  static constexpr int kBlockBytes = kBlock / 8 * bits_of(kInput);

 public:
  static constexpr int kChunks = kRecords.columns() / kChunkColumns;
  static constexpr int kBytes = kRecords.bytes();

  // The whole of a chunk, where the row's power is known. For a whole warp, whose lanes have
  // consecutive chunks. The first of an MMA's stores its word of scales, and as much padding.
  template <typename T>
  __device__ static void store(const ChunkOf<T>& chunk, uint32_t index, const BlockScaling& scaling,
                               float power, uint8_t* row, bool enabled) {
    constexpr Records kForm = kRecords;
    constexpr int kChunksToAnMma = kChunks / kForm.mmas();
    uint32_t word = 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const float wide =
          store_codes(chunk, block, scaling, codes_of(row, index, block), kEvictNormally, enabled);
      word |= scale_byte<kInput>(wide, power) << kForm.scale_offset(place_of(index, block)) % 4 * 8;
    }
    if (kChunksToAnMma == 2) word |= __shfl_xor_sync(~0U, word, 1);
    uint8_t* const to =
        row + index / kChunks * kBytes + kCodeBytes + index % kChunks / kChunksToAnMma * 4;
    enabled = enabled && index % kChunksToAnMma == 0;
    ptx::store_global(to, word, enabled);
    if (kLayout == Layout::kTiled) ptx::store_global(to + 8, 0U, enabled);
  }

  // For an up job. A thread has a *run* of columns, which is a chunk or one block.
  template <int kColumns, typename T>
  __device__ static void start(const Intermediate& step, uint32_t row, uint32_t column,
                               const ChunkOf<T>& chunk, bool enabled = true) {
    const BlockScaling scaling(kInput, step.scaling);
    const Run<kColumns> run{step, row, column / kColumns};
    uint32_t bits = 0;
#pragma unroll
    for (int block = 0; block < run.kOwnBlocks; ++block) {
      const float wide =
          store_codes(chunk, block, scaling, run.codes(block), step.cache_policy, enabled);
      bits |= __float_as_uint(wide) >> 16 << 16 * block;
    }
    run.store_scales(bits, enabled);
  }

  // Fills a row's last record with runs of zeros.
  template <int kColumns>
  __device__ static void pad(const Intermediate& step, uint32_t row, uint32_t columns) {
#pragma unroll 1
    for (Run<kColumns> run{step, row, ceil_div(columns, kColumns)};
         run.index % (kChunks * kChunkColumns / kColumns) != 0; ++run.index) {
#pragma unroll
      for (int i = 0; i < run.kOwnBlocks * kBlockBytes; i += 8) {
        *reinterpret_cast<uint2*>(run.codes(i / kBlockBytes) + i % kBlockBytes) = {};
      }
      run.store_scales(0, true);
    }
  }

  // A Consumer's Quantizer. Most rows have only a few records, so a warp takes four at once.
  template <typename Config, typename StageRing>
  __device__ __forceinline__ static void run(const Params& params, const Shared<Config>& shared,
                                             const Job<Config>& job, int warp, StageRing& ring) {
    constexpr int kRowsAtOnce = Config::kDesign.kernel.warps() * 32 / kLanes;
    const Intermediate& step = params.intermediate;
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

  // Where a run goes. Its place in a row is the same for all of a thread's rows, so that is added
  // first.
  template <int kColumns>
  struct Run {
    static constexpr int kOwnBlocks = kColumns / kBlock;
    // BF16 holds a wide scale, so a word has a chunk's one or two.
    using Bits = std::conditional_t<kOwnBlocks == kBlocks, uint32_t, uint16_t>;

    __device__ uint8_t* codes(int block) const {
      const uint32_t first = index * kOwnBlocks;
      return ptx::offset_by(codes_of(step.records, first / kBlocks, first % kBlocks + block), row,
                            step.record_count * kBytes);
    }

    // In MX they are final: a wide scale's exponent is its byte. A record's chunks then share out
    // its padding, which finish_row() gives the reason for.
    __device__ void store_scales(uint32_t wides, bool enabled) const {
      const auto store = [&](uint32_t offset, auto bits, bool is_own = true) {
        uint8_t* const first = step.records + (index / kChunks * kBytes + kCodeBytes + offset);
        ptx::store_hinted(ptx::offset_by(first, row, step.record_count * kBytes), bits,
                          step.cache_policy, enabled && is_own);
      };
      constexpr Records kForm = kRecords;
      const uint32_t chunk = index % kChunks;
      const uint32_t own = kForm.scale_offset(chunk) - kCodeBytes;
      if constexpr (has_row_scale(kInput)) {
        Bits* const first = reinterpret_cast<Bits*>(step.rows) + index;
        ptx::store_hinted(ptx::offset_by(first, row, step.row_bytes), Bits(wides),
                          step.cache_policy, enabled);
      } else if constexpr (kInput == InputFormat::kMxfp8) {
        store(own, wides >> 7);
        if (kLayout == Layout::kTiled) store(own + 8, 0U);
      } else {
        store(own, uint8_t(wides >> 7));
        if (kLayout == Layout::kTiled) {
          store(4 * chunk + 2, uint16_t{0}, chunk < 2);
          store(4 * chunk, 0U, chunk >= 2);
        } else {
          store(own + 2, uint8_t{0});
        }
      }
    }

    const Intermediate& step;
    uint32_t row;
    uint32_t index;
  };

  // Returns the block's wide scale.
  template <typename T>
  __device__ static float store_codes(const ChunkOf<T>& chunk, int block,
                                      const BlockScaling& scaling, uint8_t* to, uint64_t policy,
                                      bool enabled) {
    constexpr Records kForm = kRecords;
    float values[kChunkColumns];
    const float wide = scale_block<kInput>(chunk, block * kBlock, scaling, values);
    const auto word = [&](int i) {
      float eight[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) eight[j] = values[kForm.column_at(block * kBlock + 8 * i + j)];
      return ptx::round_to_fp4(eight);
    };
    if constexpr (kInput == InputFormat::kNvfp4) {
      ptx::store_hinted(to, uint2{word(0), word(1)}, policy, enabled);
    } else if constexpr (kInput == InputFormat::kMxfp4) {
      ptx::store_hinted(to, uint4{word(0), word(1), word(2), word(3)}, policy, enabled);
    } else {
      uint4 halves[2];
      store_fp8(halves, values, [&](int byte) { return kForm.column_at(byte); });
      ptx::store_hinted(to, halves[0], policy, enabled);
      ptx::store_hinted(to + 16, halves[1], policy, enabled);
    }
    return wide;
  }

  // For a whole warp. `from` has the row's wide scales. A record's padding is written too, or L2
  // would fetch it from memory to complete the sector.
  __device__ static void finish_row(const Intermediate& step, uint32_t row, uint32_t from,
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
    const BlockScaling scaling(kInput, step.static_scale);
    const uint32_t records = ceil_div(step.columns, Writer::kChunks * kChunkColumns);
    ChunkOf<T> chunk;
    const auto store = [&](uint32_t column, float power) {
      const uint32_t index = column / kChunkColumns;
      Writer::store(chunk, index, scaling, power, step.out + row * records * Writer::kBytes,
                    index < records * Writer::kChunks);
    };
    if constexpr (has_row_scale(kInput)) {
      int first;
      const float widest = scaling.wide(scan_row(step, x, chunk, first));
      if (threadIdx.x == 0) step.scales[row] = scaling.row_scale(widest);
      for_each_chunk(step, x, chunk, first, [&](int at) { store(at, scaling.power(widest)); });
    } else {
      for (int first = 0; first < step.columns; first += blockDim.x * kChunkColumns) {
        const int column = first + threadIdx.x * kChunkColumns;
        chunk.load(step, x, column);
        store(column, 1);
      }
    }
  }
  // As in cuda/quantize.cu, one block keeps the launch from ending before the sort.
  if (step.follows_sort && blockIdx.x == 0) ptx::follow_previous_kernel();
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
