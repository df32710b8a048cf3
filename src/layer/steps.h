// The steps that families share, as plain data.
//
//   linear:  [input] -> [quantize] -> GEMM
//   MoE:     [input] -> [sort] -> [quantize] -> up GEMM with the activation
//                              -> [quantize] -> down GEMM -> sum
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "format/activation.h"
#include "pack/packed.h"
#include "plan/schedule.h"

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

ANYFP4_HOST_DEVICE inline float read_weight(const void* weights, Dtype dtype, int index) {
#ifdef __CUDA_ARCH__
  if (dtype == Dtype::kFp32) return read_routing(static_cast<const float*>(weights) + index);
  const uint16_t bits = read_routing(static_cast<const uint16_t*>(weights) + index);
  float half;
  asm("cvt.f32.f16 %0, %1;" : "=f"(half) : "h"(bits));
  return dtype == Dtype::kFp16 ? half : __uint_as_float(uint32_t{bits} << 16);
#else
  return load_float(weights, dtype, index);
#endif
}

// A token has the slots that the caller gave it, and then one for each shared expert.
struct Routing {
  const void* ids = nullptr;
  const void* weights = nullptr;
  const int32_t* expert_map = nullptr;
  int64_t expert_map_size = 0;
  Dtype ids_dtype = Dtype::kInt32;
  Dtype weights_dtype = Dtype::kFp32;
  int experts = 0;
  int top_k = 1;
  int shared = 0;  // the last of the experts, and of top_k
  Dtype shared_weights_dtype = Dtype::kFp32;
  const void* shared_weights = nullptr;  // one for each token; null for ones

  // Where a slot is in `ids` and `weights`. The shared ones get -shared to -1.
  constexpr int place_of(int token, int choice) const {
    return choice < top_k - shared ? token * (top_k - shared) + choice : choice - top_k;
  }

  constexpr int place_of(int slot) const {
    return shared == 0 ? slot : place_of(slot / top_k, slot % top_k);
  }

  // The slot's local expert, or -1.
  ANYFP4_HOST_DEVICE int expert_of(int slot) const { return expert_in(place_of(slot)); }

  ANYFP4_HOST_DEVICE int expert_in(int place) const {
    const int at = std::max(place, 0);
    return expert_at(place, ids_dtype == Dtype::kInt64
                                ? read_routing(static_cast<const int64_t*>(ids) + at)
                                : read_routing(static_cast<const int32_t*>(ids) + at));
  }

  // Ids come from other software, so any value is allowed.
  ANYFP4_HOST_DEVICE int expert_at(int place, int64_t id) const {
    if (expert_map != nullptr)
      id = id >= 0 && id < expert_map_size ? read_routing(expert_map + id) : -1;
    if (place < 0) return experts + place;
    return id >= 0 && id < experts - shared ? static_cast<int>(id) : -1;
  }

  // For a layer whose router weights go on the experts' input.
  ANYFP4_HOST_DEVICE float input_weight(int slot) const {
    const int place = place_of(slot);
    return place >= 0 ? read_weight(weights, weights_dtype, place) : 1;
  }

  // What the sum multiplies a slot's row by. `scale` is for the routed ones.
  ANYFP4_HOST_DEVICE float output_weight(int slot, bool weighted, float scale) const {
    const int place = place_of(slot);
    return place >= 0 ? routed_weight(place, weighted, scale) : shared_weight(slot / top_k);
  }

  ANYFP4_HOST_DEVICE float routed_weight(int place, bool weighted, float scale) const {
    return weighted ? read_weight(weights, weights_dtype, place) * scale : scale;
  }

  ANYFP4_HOST_DEVICE float shared_weight(int token) const {
    return shared_weights != nullptr ? read_weight(shared_weights, shared_weights_dtype, token) : 1;
  }
};

// Where an adapter meets the experts, between their GEMMs. Each array is null, or has a row at each
// slot's place_of(), in the call's dtype.
struct Adapter {
  const void* addend = nullptr;  // to the gate's sums, if there is one, and then to up's
  void* intermediate = nullptr;  // before the down projection's pre_quant_scale

  constexpr bool any() const { return addend != nullptr || intermediate != nullptr; }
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

// The start of each of `runs` runs of weights, for L2 to fetch ahead of their GEMM.
struct HeadStart {
  const uint8_t* weights = nullptr;
  uint32_t stride = 0;
  uint32_t runs = 0;
  uint32_t lines = 0;  // of 128 bytes, from each run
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

  // For a linear layer in FP8, whose GEMM reads nothing but weights before its wait. With one, that
  // GEMM may start before the kernel ahead of this step has ended.
  HeadStart head_start;
  int zeros = 0;  // to write after the scales, for a GEMM that quantizes further rows itself

  // For a grouped GEMM, which neither gathers nor knows of router weights.
  bool grouped = false;
  const int* scale_rows = nullptr;   // where each row's block scales go; null for its own number
  const int* slot_of_row = nullptr;  // if there is one, a row is that of its slot's token
  Routing routing;
  bool weights_on_input = false;
};

struct SortStep {
  Routing routing;
  Schedule schedule;
  int* counters = nullptr;  // [sort_blocks(), experts], scratch
  // For a short sort, if the next kernel reads nothing before its wait. That may then start before
  // the kernel ahead of the sort has ended.
  bool starts_next_early = false;
};

enum class Stage { kLinear, kExpertsUp, kExpertsDown };

// The rows that the down GEMM leaves for the sum.
enum class Partials {
  kFp32,
  kPairedFp32,  // each 16 columns in the order 0, 8, 1, 9, ..., as an MMA's lanes hold them
  kBf16,        // see has_bf16_partials()
};

// out = x W^T, with the weights' scales and bias.
struct Gemm {
  Packed weights;
  int outputs = 0;  // without padding; half the rows of a gated GEMM
  int inputs = 0;
  const void* x = nullptr;
  int64_t x_stride = 0;
  void* out = nullptr;  // one row to a slot
  int64_t out_stride = 0;
};

// The same in tiles of tokens, for a linear layer or for either of an MoE's GEMMs.
struct GemmStep : Gemm {
  Stage stage = Stage::kLinear;
  Partials partials = Partials::kFp32;  // the down GEMM only
  const float* x_scales = nullptr;      // if x is quantized, one for each of its rows
  Routing routing;
  Schedule schedule;

  bool activates = false;  // the up GEMM always does, and a linear layer may
  Activation activation;

  // The up GEMM only.
  bool weights_on_input = false;
  const float* out_scale = nullptr;  // [experts, outputs]: the down projection's pre_quant_scale
  Adapter adapter;

  constexpr bool gated() const { return activates && activation.gated(); }
  constexpr int rows() const { return gated() ? 2 * round_up(outputs, 8) : outputs; }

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

  // Negative if the adapter has none for it.
  ANYFP4_HOST_DEVICE int64_t adapter_row(int row) const {
    return adapter.any() ? routing.place_of(slot(row)) : -1;
  }

  // The rows of x for several of the output's, with their look-ups in flight together.
  template <size_t kCount>
  ANYFP4_HOST_DEVICE std::array<uint32_t, kCount> x_rows(std::array<uint32_t, kCount> rows) const {
    if (stage != Stage::kExpertsUp) return rows;
    for (uint32_t& row : rows) row = slot(static_cast<int>(row));
    for (uint32_t& row : rows) row /= routing.top_k;
    return rows;
  }

  ANYFP4_HOST_DEVICE int x_row(int row) const {
    return static_cast<int>(x_rows(std::array{static_cast<uint32_t>(row)})[0]);
  }
};

// out[token] = the sum over its filled slots of output_weight() * the slot's row of partials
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
  // An output that can't stay in L2 had better not push out the rows that are still there.
  bool outgrows_l2 = false;

  // -1 for an empty slot.
  ANYFP4_HOST_DEVICE int row(int slot) const {
    if (row_of_slot != nullptr) return read_routing(row_of_slot + slot);
    return routing.expert_of(slot) >= 0 ? slot : -1;
  }
};

}  // namespace anyfp4::core
