// How an MoE's slots are cut into tiles of one expert each.
//
// A *slot* is one (token, choice) pair, numbered token * top_k + choice. In a linear layer it is
// simply a token. Each slot has its own *row* between the steps: its place in the sort or, without
// one, its number. The sum takes a token's slots in order, so results don't depend on those places.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/math.h"

namespace anyfp4::core {

// Up to `tile_tokens` slots of one expert: rows first .. first + count.
struct alignas(16) TokenTile {
  int expert = 0;
  int first = 0;
  int count = 0;
  int finished = 0;  // where one launch runs both GEMMs: up jobs, quantized rows, and down jobs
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

// Up to here, blocks that search the ids find their slots sooner than a sort would.
constexpr int kMostSearchedSlots = 64;

constexpr int kSortThreads = 1024;  // to a block, at most

// A sort's blocks count in shared memory, unless there are more experts than this.
constexpr int kMostSharedCounters = 2048;

// Whether one block has a thread for each slot, and for each expert.
constexpr bool is_short_sort(int slots, int experts) {
  return std::max(slots, experts) <= kSortThreads;
}

// More than one block takes a second launch, which pays from about 4096 slots. Each has at most two
// counters to a slot, for which a workspace always has room.
constexpr int sort_blocks(int64_t slots, int64_t experts) {
  if (slots <= 4096 || experts > kMostSharedCounters) return 1;
  return static_cast<int>(std::min<int64_t>(slots / (experts <= 1024 ? 512 : 1024), 32));
}

}  // namespace anyfp4::core
