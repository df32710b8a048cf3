// Every way in which a wgmma kernel can share out a layer, whether or not the planner picks it.

#include <bit>

#include "device_test.h"
#include "families/hopper_linear/kernels.h"

namespace anyfp4::core {
namespace {

class HopperTest : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (!IsSkipped() && backend().device().image != "sm_90") {
      GTEST_SKIP() << "needs an sm_90 GPU";
    }
  }

  // `arrange` lists the launches to try, given the plain one.
  static void expect_launches(const LayerSpec& spec, const Inputs& inputs, int64_t most_tokens,
                              const std::function<std::vector<Launch>(Launch)>& arrange) {
    Reference reference(spec, inputs, most_tokens);
    for_each_kernel(spec, inputs, [&](const Layer& layer, const Trial& trial) {
      Plan plan = layer.plan(trial.call());
      if (!is_named(plan.kernel(), "sm90_")) return;
      Launch plain = plan.first;
      plain.k_blocks = 1;
      plain.narrow_blocks = 0;
      plain.later_tiles = 0;
      for (const Launch& launch : arrange(plain)) {
        SCOPED_TRACE(
            fmt::format("{} parts of K, {} narrow", launch.k_blocks, launch.narrow_blocks));
        plan.first = launch;
        trial.poison();
        layer.run(trial.call(), plan);
        expect_match(reference, layer, trial);
      }
    });
  }
};

INSTANTIATE_TEST_SUITE_P(On, HopperTest, testing::Values("cuda"),
                         [](const auto& test) { return test.param; });

TEST_P(HopperTest, SmallLayersSplitAlongK) {
  // The first comes and goes through TMA. The second is too ragged for either.
  for (const auto& [shape, tokens] :
       {std::pair{sized(kFormats[0], 72, 1472), 267}, {sized(kFormats[2], 67, 1056), 27}}) {
    const LayerSpec spec = random().linear(shape, true);
    expect_launches(
        spec, random_inputs(random(), spec, tokens, 1, Dtype::kBf16), tokens, [&](Launch launch) {
          std::vector<Launch> launches;
          for (; launch.k_blocks <= hopper_linear::most_k_blocks(*launch.kernel, spec.inputs());
               launch.k_blocks *= 2) {
            launches.push_back(launch);
          }
          return launches;
        });
  }
}

TEST_P(HopperTest, NarrowBlocksAfterWideOnes) {
  const LayerSpec spec = random().linear(sized(kFormats[0], 40008, 1088), true);
  expect_launches(spec, random_inputs(random(), spec, 70, 1, Dtype::kFp16), 4, [](Launch launch) {
    std::vector<Launch> launches;
    if (launch.rows() == kWarpgroupRows) return launches;
    for (const int narrow : {1, 100, 200}) {
      launch.narrow_blocks = narrow;
      launches.push_back(launch);
    }
    return launches;
  });
}

TEST_P(HopperTest, SmallLayersInPairsOfBlocks) {
  // Each ends in a tile that isn't full. The first has several groups, the next two have narrow
  // blocks, and the last has an odd count of blocks, whether they have 128 rows or 192.
  for (const auto& [shape, tokens, narrow] : {std::tuple{sized(kFormats[0], 2280, 384), 2900, 0},
                                              {sized(kFormats[2], 8840, 128), 300, 4},
                                              {sized(kFormats[2], 13100, 128), 300, 4},
                                              {sized(kFormats[0], 19304, 128), 270, 0}}) {
    const LayerSpec spec = random().linear(shape, true);
    const Inputs inputs = random_inputs(random(), spec, tokens, 1, Dtype::kBf16);
    int paired = 0;
    expect_launches(spec, inputs, inputs.tokens, [&, narrow = narrow](Launch launch) {
      launch.narrow_blocks = narrow;
      if (!hopper_linear::is_paired(launch, spec.outputs(), spec.inputs(),
                                    ceil_div(inputs.tokens, launch.kernel->tokens),
                                    backend().device().sm_count)) {
        return std::vector<Launch>{};
      }
      ++paired;
      return std::vector{launch};
    });
    EXPECT_GE(paired, 2);
  }
}

// Rows are quantized alike wherever that happens, so the bits mustn't change.
void expect_same_bits(const Layer& layer, const Trial& trial, Plan plan, int later_tiles) {
  SCOPED_TRACE(fmt::format("{} later tiles", later_tiles));
  const auto bits_with = [&](int tiles) {
    plan.first.later_tiles = tiles;
    trial.poison();
    layer.run(trial.call(), plan);
    std::vector<uint32_t> bits;
    for (const float y : trial.output()) bits.push_back(std::bit_cast<uint32_t>(y));
    return bits;
  };
  EXPECT_TRUE(bits_with(later_tiles) == bits_with(0));
}

TEST_P(HopperTest, SmallLayersThatQuantizeTheirLaterTiles) {
  // The first row ends inside a group, and the second takes two batches of loads. With so few
  // blocks the MMAs have to wait for the rows.
  for (const auto& [shape, tokens, dtype] :
       {std::tuple{sized(kFormats[0], 72, 1072), 530, Dtype::kBf16},
        {sized(kFormats[2], 24, 4128), 261, Dtype::kFp16}}) {
    LayerSpec spec = random().linear(shape, true);
    spec.precision = Precision::kA8;
    spec.parts[0].experts[0].input_scale_fp8 = 0.008F;  // It would clip some of the rows.
    const Inputs inputs = random_inputs(random(), spec, tokens, 1, dtype);
    Reference reference(spec, inputs);
    const Layer layer(spec, backend());
    Trial trial(layer, inputs);
    for (const char* kernel : {"sm90_fp8_128x192", "sm90_fp8_128x256"}) {
      trial.call().kernel = kernel;
      Plan plan = layer.plan(trial.call());
      plan.first.k_blocks = 1;
      plan.first.later_tiles = ceil_div(tokens, plan.kernel().tokens) - 1;
      layer.run(trial.call(), plan);
      expect_match(reference, layer, trial);
      expect_same_bits(layer, trial, plan, 1);
    }
  }
}

TEST_P(HopperTest, LaterTilesInPairsOfBlocksWithRowsOfAnySize) {
  LayerSpec spec = random().linear(sized(kFormats[0], 8192, 2048), true);
  spec.precision = Precision::kA8;
  Inputs inputs = random_inputs(random(), spec, 4099, 1, Dtype::kBf16);
  const std::array odd = {0.0F, 0x1p-130F, 0x1p100F, INFINITY, NAN};
  for (size_t i = 0; i < odd.size(); ++i) {
    const auto row = inputs.x.end() - static_cast<int64_t>(700 * i + 1) * spec.inputs();
    std::fill_n(row, spec.inputs(), 0.0F);
    row[static_cast<int64_t>(i)] = odd[i];
  }
  const Layer layer(spec, backend());
  const Trial trial(layer, inputs);
  const Plan plan = layer.plan(trial.call());
  ASSERT_GT(plan.first.later_tiles, 0);
  expect_same_bits(layer, trial, plan, plan.first.later_tiles);
}

TEST_P(HopperTest, AShortLastGroupOfTiles) {
  // 9 tiles of 256 tokens up to 65 of 32, in groups of at most 4 to 8, and more than one to a
  // block.
  const LayerSpec spec = random().linear(sized(kFormats[2], 2056, 64));
  expect_reference(spec, random_inputs(random(), spec, 2051, 1, Dtype::kBf16));
}

}  // namespace
}  // namespace anyfp4::core
