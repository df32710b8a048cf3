// How an MoE's slots are cut into tiles, and the order of the jobs. None of it needs a GPU.

#include "plan/schedule.h"

#include <gtest/gtest.h>

#include <set>

#include "cuda/jobs/order.h"
#include "cuda/jobs/planning.h"
#include "families/sm120_tiled/kernels.h"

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
  for (uint32_t index = 0; index < 3 * 4 * 4 * 4 * 9 * 16 * 3; ++index) {
    uint32_t rest = index;
    const auto draw = [&](uint32_t count) { return std::exchange(rest, rest / count) % count; };
    jobs::JobOrder order{{1 + draw(4), draw(3), draw(4)}, 1 + draw(4)};
    for (size_t i = 0; i < 2; ++i) {
      order.lags[i] = (order.parts[i + 1] > 0 ? order.most_in_group : 0) + 2 * draw(3);
    }
    const uint32_t tiles = draw(16);
    order.pass_parts = draw(3);
    const uint32_t to_an_expert = 1 + index % 7;
    std::set<std::array<uint32_t, 3>> seen;
    std::vector<std::array<uint32_t, 3>> finished(tiles);
    std::array<jobs::JobOrder::Run, 5> blocks{};
    for (uint32_t ticket = 0; ticket < order.jobs(tiles); ++ticket) {
      auto place = order.place(ticket, tiles, blocks[ticket * ticket / 7 % 5]);
      if (const uint32_t first = place.tile / to_an_expert * to_an_expert;
          place.phase != jobs::kQuantizing) {
        place = order.in_group(place, first, std::min(first + to_an_expert, tiles));
      }
      const auto [phase, tile, part] = std::tuple(place.phase, place.tile, place.part);
      ASSERT_TRUE(tile < tiles && part < order.parts.at(phase)) << index;
      ASSERT_TRUE(seen.insert({static_cast<uint32_t>(phase), tile, part}).second) << index;
      ++finished[tile][phase];
      for (int before = 0; before < phase; ++before) {
        ASSERT_EQ(finished[tile][before], order.parts[before]) << index;
      }
    }
  }
}

TEST(Schedule, AnExpertsTilesTakeEachBlockOfRowsTogether) {
  const jobs::JobOrder order{{2}, 4};
  jobs::JobOrder::Run run;
  std::string taken;
  for (uint32_t ticket = 2; ticket < order.jobs(6); ++ticket) {
    const auto place = order.in_group(order.place(ticket, 6, run), 1, 6);
    taken += std::to_string(place.tile) + "ab"[place.part] + ' ';
  }
  EXPECT_EQ(taken, "1a 2a 3a 1b 2b 3b 4a 5a 4b 5b ");
}

TEST(Schedule, ALastWaveIsCutOnlyWhereItsPiecesStillFit) {
  const auto pieces = [](int jobs) { return 1 << jobs::LastWave::of(jobs, 20).halvings; };
  EXPECT_EQ((std::array{pieces(5), pieces(40), pieces(45), pieces(46), pieces(50), pieces(51)}),
            (std::array{1, 1, 4, 2, 2, 1}));
  for (uint32_t count = 1; count < 100; ++count) {
    const auto wave = jobs::LastWave::of(count, 20);
    std::vector<uint32_t> quarters(count);  // a bit for each
    uint32_t ticket = 0;
    for (; wave.job(ticket) < count; ++ticket) {
      const uint32_t each = wave.has(ticket) ? 4 >> wave.halvings : 4;
      quarters[wave.job(ticket)] += ((1 << each) - 1) << (each < 4 ? each * wave.piece(ticket) : 0);
    }
    ASSERT_EQ(quarters, std::vector<uint32_t>(count, 15));
    ASSERT_EQ(ceil_div(ticket, 20), ceil_div(count, 20));
  }
}

TEST(Schedule, AnAtomicSumTakesPassesOnlyWhereTheySaveBytes) {
  const auto parts = [](const char* gpu, int64_t hidden, int64_t width, int64_t tokens) {
    const Problem problem{.down = {Format::kNvfp4, 16, hidden, width}, .tokens = tokens};
    return jobs::parts_to_a_pass(sm120_tiled::design_of(sm120_tiled::kKernels[2]), problem,
                                 describe_device(gpu));
  };
  EXPECT_EQ(parts("spark", 2048, 512, 8192), 1);
  EXPECT_EQ(parts("spark", 2048, 512, 4096), 2);
  EXPECT_EQ(parts("spark", 2048, 512, 2048), 0);
  EXPECT_EQ(parts("spark", 1024, 2688, 8192), 0);
  EXPECT_EQ(parts("rtx pro 6000", 2048, 512, 8192), 0);
}

}  // namespace
}  // namespace anyfp4::core
