// How an MoE's slots are cut into tiles, and the order of the jobs. None of it needs a GPU.

#include "plan/schedule.h"

#include <gtest/gtest.h>

#include <set>

#include "cuda/jobs/order.h"
#include "plan/problem.h"

namespace anyfp4::core {
namespace {

TEST(Schedule, NoRoutingMakesMoreTilesThanTheBound) {
  // Three experts, and up to 14 slots on each.
  for (int tile = 1; tile <= 5; ++tile) {
    for (int counts = 0; counts < 15 * 15 * 15; ++counts) {
      const std::array own = {counts % 15, counts / 15 % 15, counts / 225};
      const int slots = own[0] + own[1] + own[2];
      ASSERT_LE(ceil_div(own[0], tile) + ceil_div(own[1], tile) + ceil_div(own[2], tile),
                most_tiles({.experts = 3, .tokens = slots}, tile, true));
    }
  }
}

TEST(Schedule, AnExpertsTilesCoverItAndAreNearlyEqual) {
  for (const auto& [most, multiple] : {std::pair{192, 8}, {80, 8}, {5, 5}}) {
    const Schedule schedule{.tile_tokens = most, .tile_multiple = multiple};
    for (int rows = 1; rows < 2000; ++rows) {
      std::vector<TokenTile> tiles(ceil_div(rows, most));
      schedule.cut({3, 100, rows}, tiles.data());
      int next = 100;
      for (const TokenTile& tile : tiles) {
        ASSERT_EQ(std::pair(tile.expert, tile.first), std::pair(3, next));
        ASSERT_TRUE(tile.count > 0 && tile.count <= most) << rows;
        ASSERT_LT(tiles.front().count - tile.count, 2 * multiple) << rows;
        next += tile.count;
      }
      ASSERT_EQ(next, 100 + rows);
    }
  }
}

// Otherwise a block could wait for ever.
TEST(Schedule, EveryJobComesOnceAndAfterItsInputs) {
  for (uint32_t index = 0; index < 3 * 4 * 4 * 4 * 9 * 16; ++index) {
    uint32_t rest = index;
    const auto draw = [&](uint32_t count) { return std::exchange(rest, rest / count) % count; };
    jobs::JobOrder order{{1 + draw(4), draw(3), draw(4)}, 1 + draw(4)};
    for (size_t i = 0; i < 2; ++i) {
      order.lags[i] = (order.parts[i + 1] > 0 ? order.group : 0) + 2 * draw(3);
    }
    const uint32_t tiles = draw(16);
    std::set<std::array<uint32_t, 3>> seen;
    std::vector<std::array<uint32_t, 3>> finished(tiles);
    std::array<jobs::JobOrder::Run, 5> blocks{};
    for (uint32_t ticket = 0; ticket < order.jobs(tiles); ++ticket) {
      const auto [phase, tile, part] = order.place(ticket, tiles, blocks[ticket * ticket / 7 % 5]);
      ASSERT_TRUE(tile < tiles && part < order.parts.at(phase)) << index;
      ASSERT_TRUE(seen.insert({static_cast<uint32_t>(phase), tile, part}).second) << index;
      ++finished[tile][phase];
      for (int before = 0; before < phase; ++before) {
        ASSERT_EQ(finished[tile][before], order.parts[before]) << index;
      }
    }
  }
}

}  // namespace
}  // namespace anyfp4::core
