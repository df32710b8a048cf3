// The steps of a call, as plain data that a backend runs.
//
//   linear:  [input] -> [quantize] -> GEMM
//   MoE:     [input] -> [sort] -> [quantize] -> up GEMM with the activation
//                              -> [quantize] -> down GEMM -> sum
//
// On tcgen05, each "quantize -> GEMM" is "describe -> quantize -> grouped GEMM -> [finish]".
//
// A *slot* is one (token, choice) pair, numbered token * top_k + choice. In a linear layer it is
// simply a token. Each slot has its own *row* between the steps: its place in the sort or, without
// one, its number. The sum takes a token's slots in order, so results don't depend on those places.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "format/activation.h"
#include "pack/packed.h"

namespace anyfp4::core {

// A kernel may read routing before its wait for the previous kernel, which is what discards stale
// lines from an SM's L1. So these reads go to L2.
template <typename T>
ANYFP4_HOST_DEVICE T read_routing(const T* value) {
#ifdef __CUDA_ARCH__
  return __ldcg(value);
#else
  return *value;
#endif
}

struct Routing {
  const void* ids = nullptr;
  const void* weights = nullptr;
  const int32_t* expert_map = nullptr;
  int64_t expert_map_size = 0;
  Dtype ids_dtype = Dtype::kInt32;
  Dtype weights_dtype = Dtype::kFp32;
  int experts = 0;
  int top_k = 1;

  // The slot's local expert, or -1. Ids come from other software, so any value is allowed.
  ANYFP4_HOST_DEVICE int expert_of(int slot) const {
    int64_t id = ids_dtype == Dtype::kInt64 ? read_routing(static_cast<const int64_t*>(ids) + slot)
                                            : read_routing(static_cast<const int32_t*>(ids) + slot);
    if (expert_map != nullptr)
      id = id >= 0 && id < expert_map_size ? read_routing(expert_map + id) : -1;
    return id >= 0 && id < experts ? static_cast<int>(id) : -1;
  }
};

// Up to `tile_tokens` slots of one expert: rows first .. first + count.
struct alignas(16) TokenTile {
  int expert = 0;
  int first = 0;
  int count = 0;
  int finished = 0;  // jobs of the up GEMM, where one launch runs both GEMMs
};

// What a sort found.
struct Tally {
  int tiles = 0;
  int rows = 0;
  std::array<uint32_t, 2> tickets{};  // taken by the blocks of the up and the down GEMM
};

struct Schedule {
  int slots = 0;
  int tile_tokens = 0;
  int tile_multiple = 0;  // divides tile_tokens
  int tile_count = 0;     // with routing, an upper bound: the spare tiles are empty

  // Written by the sort. Without one they are null, and each of an MoE's slots stands for a tile.
  TokenTile* tiles = nullptr;
  int* slot_of_row = nullptr;
  int* row_of_slot = nullptr;  // -1 for an empty slot
  Tally* tally = nullptr;

  // An expert has as few tiles as hold its rows, as equal as whole multiples allow.
  constexpr int tiles_for(int rows) const { return ceil_div(rows, tile_tokens); }
  constexpr void cut(TokenTile all, TokenTile* to) const {
    const int multiples = ceil_div(all.count, tile_multiple);
    const int count = tiles_for(all.count);
    for (int i = 0; i < count; ++i) {
      const int size = (multiples / count + (i < multiples % count ? 1 : 0)) * tile_multiple;
      to[i] = {all.expert, all.first, std::min(size, all.count)};
      all.first += size;
      all.count -= size;
    }
  }
};

// Copies x, times pre_quant_scale if there is one, to the form that the first GEMM reads.
struct InputStep {
  const void* x = nullptr;
  int64_t x_stride = 0;
  const float* scale = nullptr;
  void* out = nullptr;
  int tokens = 0;
  int columns = 0;
  Dtype dtype = Dtype::kBf16;
};

// Rounds rows to a format of fewer bits, in the order of pack/fp8_order.h or pack/block_order.h.
struct QuantizeStep {
  const void* x = nullptr;
  int64_t x_stride = 0;
  InputFormat format = InputFormat::kFp8;
  uint8_t* out = nullptr;  // rows of quantized_row_bytes()
  float* scales = nullptr;
  uint8_t* block_scales = nullptr;
  float static_scale = 0;
  int rows = 0;
  const Tally* tally = nullptr;  // if there is one, only its rows are filled
  int columns = 0;
  int block = 16;             // of the weights
  bool follows_sort = false;  // and so needs nothing from the kernel before it
  Dtype dtype = Dtype::kBf16;

  // For a grouped GEMM, which neither gathers nor knows of router weights.
  bool grouped = false;
  const int* scale_rows = nullptr;   // where each row's block scales go; null for its own number
  const int* slot_of_row = nullptr;  // if there is one, a row is that of its slot's token
  Routing routing;
  bool weights_on_input = false;
};

// Up to here, a portable kernel's blocks find their slots sooner than a sort would.
constexpr int kMostSearchedSlots = 64;

// A sort's blocks count in shared memory, unless there are more experts than this.
constexpr int kMostSharedCounters = 2048;

// More than one block takes a second launch, which pays from about 4096 slots.
constexpr int sort_blocks(int64_t slots, int64_t experts) {
  if (slots <= 4096 || experts > kMostSharedCounters) return 1;
  return static_cast<int>(std::min<int64_t>(slots / 1024, 32));
}

struct SortStep {
  Routing routing;
  Schedule schedule;
  int* counters = nullptr;  // [sort_blocks(), experts], scratch
};

// The last is the down GEMM and the sum in one.
enum class Stage { kLinear, kExpertsUp, kExpertsDown, kExpertsDownAndSum };

// The rows that the down GEMM leaves for the sum.
enum class Partials {
  kFp32,
  kPairedFp32,  // each 16 columns in the order 0, 8, 1, 9, ..., as an MMA's lanes hold them
  kBf16,        // see has_bf16_partials()
};

struct GemmStep {
  Stage stage = Stage::kLinear;
  Dtype dtype = Dtype::kBf16;
  Packed weights;
  int outputs = 0;  // without padding; half the rows of a gated GEMM
  int inputs = 0;
  // On the CPU, x and the up GEMM's output hold values of `dtype` as FP32.
  const void* x = nullptr;
  int64_t x_stride = 0;
  const float* x_scales = nullptr;  // if x is quantized, one for each of its rows
  void* out = nullptr;              // one row to a slot
  int64_t out_stride = 0;
  Routing routing;
  Schedule schedule;
  bool weights_on_input = false;

  // The up GEMM only.
  Activation activation;
  const float* out_scale = nullptr;  // [experts, outputs]: the down projection's pre_quant_scale
  const uint8_t* down_weights = nullptr;  // to prefetch
  int64_t down_expert_bytes = 0;

  Partials partials = Partials::kFp32;  // Stage::kExpertsDown only
  float sum_scale = 1;                  // Stage::kExpertsDownAndSum only
  const uint8_t* x_block_scales = nullptr;

  constexpr bool gated() const { return stage == Stage::kExpertsUp && activation.gated(); }
  constexpr int rows() const { return gated() ? 2 * outputs : outputs; }

  // With several tokens and no sort, a block must look through the ids for its tile's slots.
  constexpr bool searches() const {
    return stage != Stage::kLinear && schedule.tiles == nullptr && schedule.slots > routing.top_k;
  }

  // Unless it searches.
  ANYFP4_HOST_DEVICE TokenTile tile(int index) const {
    if (index >= schedule.tile_count) return {};
    if (schedule.tiles != nullptr) {
      const TokenTile& tile = schedule.tiles[index];
      return {read_routing(&tile.expert), read_routing(&tile.first), read_routing(&tile.count)};
    }
    if (stage != Stage::kLinear) {
      const int expert = routing.expert_of(index);
      return {expert, index, expert >= 0 ? 1 : 0};
    }
    const int first = index * schedule.tile_tokens;
    return {0, first, std::min(schedule.tile_tokens, schedule.slots - first)};
  }

  ANYFP4_HOST_DEVICE int slot(int row) const {
    return schedule.slot_of_row != nullptr ? read_routing(schedule.slot_of_row + row) : row;
  }

  ANYFP4_HOST_DEVICE int x_row(int row) const {
    return stage == Stage::kExpertsUp ? slot(row) / routing.top_k : row;
  }
};

// A GEMM on tcgen05, with a group for each tile of the schedule. It applies scales and bias, and
// leaves BF16 sums in the order of the weights' rows. Its x is in the order of its output.
struct GroupedStep {
  GemmStep gemm;
  InputFormat format = InputFormat::kNvfp4;
  void* sums = nullptr;  // 16-byte aligned, as is each row
  int64_t sums_stride = 0;
  uint8_t* scratch = nullptr;   // of grouped_scratch_bytes()
  int* scale_rows = nullptr;    // for an MoE's QuantizeStep
  float* row_scales = nullptr;  // [groups, rows], for weights that have only an expert's scale
};

// Writes a GroupedStep's descriptors, since only the device knows the groups' sizes.
struct DescribeStep : GroupedStep {};

// Turns a GroupedStep's sums into its GEMM's output, where they aren't that already.
struct FinishStep : GroupedStep {};

constexpr int kGroupBytes = 256;
constexpr int kTensorMapBytesPerSm = 16 << 10;

// With room to align the descriptors and the tensor maps.
constexpr int64_t grouped_scratch_bytes(int64_t groups, int sm_count) {
  return (groups + 2) * kGroupBytes + int64_t{sm_count} * kTensorMapBytesPerSm;
}

// out[token] = scale * sum over its filled slots of weight * the slot's row of partials
struct SumStep {
  Routing routing;
  const int* row_of_slot = nullptr;  // null without a sort
  const void* partials = nullptr;
  Partials form = Partials::kFp32;
  bool weighted = true;
  float scale = 1;
  void* out = nullptr;
  int64_t out_stride = 0;
  int tokens = 0;
  int columns = 0;
  Dtype dtype = Dtype::kBf16;

  // -1 for an empty slot.
  ANYFP4_HOST_DEVICE int row(int slot) const {
    if (row_of_slot != nullptr) return read_routing(row_of_slot + slot);
    return routing.expert_of(slot) >= 0 ? slot : -1;
  }
};

}  // namespace anyfp4::core
