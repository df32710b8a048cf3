// Every parameter of a model is honoured on every path.

#include <numeric>

#include "device_test.h"

namespace anyfp4::core {
namespace {

Token to_expert_zero() { return {.ids = {0}, .weights = {1}}; }

TEST_P(DeviceTest, E1ClampedSwiglu) {
  expect_rows(probe(ActivationKind::kSwigluClamped, 16, 16), to_expert_zero(), {99.99546});
  expect_rows(probe(ActivationKind::kSwigluClamped, -16, 10), to_expert_zero(), {-1.800563e-5});
  expect_rows(probe(ActivationKind::kSwigluClamped, 16, -16), to_expert_zero(), {-99.99546});
}

TEST_P(DeviceTest, SwigluStepLimitsTheGateAfterItsSigmoid) {
  const auto expect = [&](float limit, float gate, float up, double value) {
    LayerSpec spec = probe(ActivationKind::kSwigluStep, gate, up);
    spec.moe.activation = spec.moe.activation.limited_to(limit);
    expect_rows(spec, to_expert_zero(), {value});
  };
  expect(4, 16, -16, -16);
  expect(4, 4, 2, 7.856110);  // The gate is at the limit, but silu(4) is under it.
  expect(0.5, 1, 1, 0.25);
  expect(2, -1, 4, -0.5378828);
}

TEST_P(DeviceTest, E2GptOss) {
  expect_rows(probe(ActivationKind::kGptOss, 8, 8), to_expert_zero(), {55.99963});
  expect_rows(probe(ActivationKind::kGptOss, 1, 2), to_expert_zero(), {2.537387});
}

TEST_P(DeviceTest, E2GateAndUpFromOneMatrix) {
  // Rows of 1 on the diagonal for the gate, and of 2 for up, alternating or stacked.
  for (const bool alternating : {true, false}) {
    const Weight both = made_of(
        {Format::kNvfp4, 16, 64, 32},
        [&](int64_t row, int64_t k) {
          const bool up = alternating ? row % 2 == 1 : row >= 32;
          return (alternating ? row / 2 : row % 32) != k ? 0 : up ? 4 : 2;
        },
        [](auto...) { return 0x38; });
    LayerSpec spec = probe(ActivationKind::kGptOss, 1, 1);
    for (const int up : {0, 1}) {
      spec.parts[up].experts[0].codes = {&both.experts[0].codes.at(alternating ? up : 32 * up, 0),
                                         alternating ? 32 : 16};
    }
    expect_rows(spec, to_expert_zero(), {2.537387});
  }
}

TEST_P(DeviceTest, E3GegluAndSitu) {
  expect_rows(probe(ActivationKind::kGeglu, 1, 1), to_expert_zero(), {0.8411920});
  expect_rows(probe(ActivationKind::kSitu, 8, 32), to_expert_zero(), {82.53982});
}

TEST_P(DeviceTest, ActivationsFarFromZeroStayFinite) {
  for (const auto kind : {ActivationKind::kSwiglu, ActivationKind::kGeglu, ActivationKind::kSitu}) {
    expect_rows(probe(kind, -1e30F, 1), to_expert_zero(), {0});
  }
  expect_rows(probe(ActivationKind::kGeglu, 0x1p70F, 0x1p-68F), to_expert_zero(), {4});
}

TEST_P(DeviceTest, E4TheDownBiasIsInsideTheWeighting) {
  LayerSpec spec = tagged(2);
  const Token token{.ids = {0, 1}, .weights = {0.25, 0.5}};
  for (Matrix& down : spec.down.value().experts) down.bias.assign(32, 4);
  expect_rows(spec, token, {4.25});

  // Two tensor-parallel ranks each take half of the intermediate, and the first the bias. Their
  // sums are 4.25 in every column.
  for (const int64_t rank : {0, 1}) {
    LayerSpec shard = spec;
    shard.parts[0].shape.rows = shard.down.value().shape.columns = 16;
    for (Matrix& up : shard.parts[0].experts) up.codes.data = &up.codes.at(16 * rank, 0);
    for (Matrix& down : shard.down.value().experts) {
      down.codes.data += 8 * rank;
      if (rank == 1) down.bias.clear();
    }
    std::vector<double> row(16, rank == 0 ? 4.25 : 0);
    row.push_back(rank == 0 ? 3 : 1.25);
    expect_rows(shard, token, row);
  }
}

TEST_P(DeviceTest, E4PackingDoesNotReorderTheBias) {
  Weight weight = flat(16, 0, 200);
  std::vector<float>& bias = weight.experts[0].bias;
  bias.resize(200);
  std::iota(bias.begin(), bias.end(), 0);
  expect_rows({.parts = {weight}}, {}, {bias.begin(), bias.end()});
}

TEST_P(DeviceTest, E6InputsSurvive) {
  LayerSpec spec = random().moe(sized(kFormats[0], 32, 64), 4, ActivationKind::kSwiglu);
  spec.moe.weights_on_input = true;
  for (Weight& part : spec.parts) {
    for (Matrix& matrix : part.experts) matrix.pre_quant_scale.assign(64, 3);
  }
  for (const int64_t tokens : kBatches) {
    const auto snapshot = [&](const Call& call) {
      std::vector<uint8_t> bytes(tokens * (128 + 8 + 8));
      backend().copy(bytes.data(), call.x, tokens * 128);
      backend().copy(&bytes[tokens * 128], call.routing.ids, tokens * 8);
      backend().copy(&bytes[tokens * 136], call.routing.weights, tokens * 8);
      return bytes;
    };
    for_each_kernel(spec, random_inputs(random(), spec, tokens, 2, Dtype::kBf16),
                    [&](const Layer& layer, const Trial& trial) {
                      const std::vector<uint8_t> before = snapshot(trial.call());
                      run(layer, trial);
                      EXPECT_EQ(snapshot(trial.call()), before);
                    });
  }
}

}  // namespace
}  // namespace anyfp4::core
