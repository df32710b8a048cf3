// The steps of a call, as plain data that a backend runs.
//
//   linear:  [input] -> [quantize] -> GEMM
//   MoE:     [input] -> [sort] -> [quantize] -> up GEMM with the activation
//                              -> [quantize] -> down GEMM -> sum
//
// A *slot* is one (token, choice) pair, numbered token * top_k + choice. In a linear layer it is
// simply a token. Each slot has its own row between the steps and the sum takes them in order, so
// results don't depend on how the sort arranged an expert's slots.
#pragma once

#include <algorithm>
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

// Up to `tile_tokens` slots of one expert: positions first .. first + count of the sorted list.
struct TokenTile {
  int expert = 0;
  int first = 0;
  int count = 0;
};

struct Schedule {
  int slots = 0;
  int tile_tokens = 0;
  int tile_count = 0;  // with routing, an upper bound: the spare tiles are empty
  // Written by the sort. Null in a linear layer, and for a lone token, whose every slot is a tile.
  TokenTile* tiles = nullptr;
  int* sorted_slots = nullptr;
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

// Rounds each row to FP8 with a scale of its own (format/fp8.h), in the order of pack/fp8_order.h.
struct QuantizeStep {
  const void* x = nullptr;
  int64_t x_stride = 0;
  uint8_t* out = nullptr;  // rows of fp8_row_bytes(columns)
  float* scales = nullptr;
  float static_scale = 0;
  int rows = 0;
  int columns = 0;
  int block = 16;  // of the weights
  Dtype dtype = Dtype::kBf16;
};

struct SortStep {
  Routing routing;
  Schedule schedule;
  int* counters = nullptr;  // [experts], scratch
};

enum class Stage { kLinear, kExpertsUp, kExpertsDown };

struct GemmStep {
  Stage stage = Stage::kLinear;
  Dtype dtype = Dtype::kBf16;
  Packed weights;
  int outputs = 0;  // without padding; half the rows of a gated GEMM
  int inputs = 0;
  // On the CPU, x and the up GEMM's output hold values of `dtype` as FP32.
  const void* x = nullptr;
  int64_t x_stride = 0;
  const float* x_scales = nullptr;  // if x is FP8, one for each of its rows
  void* out = nullptr;              // one row to a slot; FP32 from the down GEMM
  int64_t out_stride = 0;
  Routing routing;
  Schedule schedule;

  // The up GEMM only.
  Activation activation;
  bool weights_on_input = false;
  const float* out_scale = nullptr;  // [experts, outputs]: the down projection's pre_quant_scale

  constexpr bool gated() const { return stage == Stage::kExpertsUp && activation.gated(); }
  constexpr int rows() const { return gated() ? 2 * outputs : outputs; }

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

  ANYFP4_HOST_DEVICE int slot(const TokenTile& tile, int token) const {
    const int position = tile.first + token;
    return schedule.sorted_slots != nullptr ? read_routing(schedule.sorted_slots + position)
                                            : position;
  }

  constexpr int x_row(int slot) const {
    return stage == Stage::kExpertsUp ? slot / routing.top_k : slot;
  }
  constexpr int64_t x_offset(int slot) const { return x_row(slot) * x_stride; }
};

// out[token] = scale * sum over its filled slots of weight * partials[slot]
struct SumStep {
  Routing routing;
  const float* partials = nullptr;
  bool weighted = true;
  float scale = 1;
  void* out = nullptr;
  int64_t out_stride = 0;
  int tokens = 0;
  int columns = 0;
  Dtype dtype = Dtype::kBf16;
};

}  // namespace anyfp4::core
