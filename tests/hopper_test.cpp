// Every way in which a wgmma kernel can share out a layer, whether or not the planner picks it.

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
  // Each ends in a tile that isn't full. The first has several groups, and the second narrow
  // blocks.
  for (const auto& [shape, tokens, narrow] : {std::tuple{sized(kFormats[0], 2280, 384), 2100, 0},
                                              {sized(kFormats[2], 8840, 128), 300, 4}}) {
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

TEST_P(HopperTest, AShortLastGroupOfTiles) {
  // 9 tiles of 256 tokens up to 65 of 32, in groups of at most 4 to 8, and more than one to a
  // block.
  const LayerSpec spec = random().linear(sized(kFormats[2], 2056, 64));
  expect_reference(spec, random_inputs(random(), spec, 2051, 1, Dtype::kBf16));
}

}  // namespace
}  // namespace anyfp4::core
