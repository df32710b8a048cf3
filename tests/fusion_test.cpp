// What a layer takes on besides its GEMMs: an activation, a shared expert, and the routing.

#include <gmock/gmock.h>

#include "device_test.h"
#include "format/names.h"
#include "harness/timing.h"

namespace anyfp4::core {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

LayerSpec activated(Synthetic& random, const WeightShape& shape, ActivationKind kind) {
  LayerSpec spec = random.linear(shape, true);
  spec.activates = true;
  spec.moe.activation = Activation::of(kind);
  if (spec.gated()) spec.parts.push_back(random.weight(shape, 1, true));
  return spec;
}

template <typename T>
std::vector<T> download(const Backend& backend, const Memory& memory, int64_t count) {
  std::vector<T> values(count);
  synchronize(backend);
  backend.copy(values.data(), memory.get(), count * sizeof(T));
  return values;
}

// Logits on the device, and room for what they choose.
struct Router {
  Router(const Backend& backend, const RouteStep& options, const std::vector<float>& values)
      : logits(upload(backend, values, options.dtype)),
        ids(backend.allocate(options.tokens * options.top_k * 4)),
        weights(backend.allocate(options.tokens * options.top_k * 4)),
        step(options) {
    step.logits = logits.get();
    step.ids = reinterpret_cast<int32_t*>(ids.get());
    step.weights = reinterpret_cast<float*>(weights.get());
  }

  // With the weights' bits, since some are NaN.
  auto choices(const Backend& backend, int64_t tokens) const {
    return std::pair(download<int32_t>(backend, ids, tokens * step.top_k),
                     download<uint32_t>(backend, weights, tokens * step.top_k));
  }

  Memory logits;
  Memory ids;
  Memory weights;
  RouteStep step;
};

TEST_P(DeviceTest, AnActivatedLayerByHand) {
  LayerSpec spec{.parts = {flat(32, 0.5, 24), flat(32, -1, 24)}, .activates = true};
  spec.parts[0].experts[0].global_scale = 1.0F / 8;
  spec.moe.activation = Activation::of(ActivationKind::kSwiglu);
  expect_rows(spec, {}, {-56.37101});  // silu(2) x -32
  spec.parts.pop_back();
  spec.moe.activation = Activation::of(ActivationKind::kRelu2);
  expect_rows(spec, {}, {4});
}

// The first width can leave through TMA, and the second can't.
TEST_P(DeviceTest, SmallLayersWithAnActivation) {
  for (const int64_t rows : {72, 37}) {
    const LayerSpec spec =
        activated(random(), sized(kFormats[0], rows, 128), ActivationKind::kSwiglu);
    expect_reference(spec, random_inputs(random(), spec, 35, 1, Dtype::kBf16));
  }
}

TEST_P(DeviceTest, EveryActivationOfALinearLayer) {
  for (int kind = 0; kind < 7; ++kind) {
    const LayerSpec spec = activated(random(), sized(kFormats[kind % 3], 264, 1152),
                                     static_cast<ActivationKind>(kind));
    for (const int64_t tokens : {1, 300}) {
      const Dtype dtype = kind % 2 == 0 ? Dtype::kBf16 : Dtype::kFp16;
      expect_reference(spec, random_inputs(random(), spec, tokens, 1, dtype), 9);
    }
  }
}

TEST_P(DeviceTest, ASharedExpertByHand) {
  LayerSpec spec = tagged(4);
  const LayerSpec other = tagged(1, 7);
  spec.shared = {other.parts[0], other.down.value()};
  spec.moe.routed_scale = 2;
  expect_rows(spec, {.ids = {2, 0}, .weights = {0.5}}, {2 * (1.5 + 0.5) + 8});
  // Its row of storage is no expert that an id can name.
  expect_rows(spec, {.ids = {4, -1}, .weights = {0.5}}, {8});
  expect_rows(spec, {.ids = {0}, .weights = {0.5}, .expert_map = {4}}, {8});
  spec.moe.weights_on_input = true;
  expect_rows(spec, {.ids = {2}, .weights = {0.5}}, {2 * 0.75 + 8});
}

TEST_P(DeviceTest, SmallLayersWithASharedExpert) {
  LayerSpec spec = random().moe(sized(kFormats[0], 64, 64), 3, ActivationKind::kSwiglu, true);
  random().add_shared(spec, 96);
  for (const int64_t tokens : {1, 40}) {
    Inputs inputs = random_inputs(random(), spec, tokens, 2, Dtype::kBf16);
    inputs.shared_weights = random().gaussian(tokens);
    expect_reference(spec, inputs);
  }
}

// Narrower than the routed ones, as wide, and wider by whole pieces or not.
TEST_P(DeviceTest, ASharedExpertOfAnyWidth) {
  for (const auto& [format, activation, width] :
       {std::tuple{kFormats[0], ActivationKind::kGptOss, 16},
        {kFormats[2], ActivationKind::kSwiglu, 128},
        {kFormats[1], ActivationKind::kRelu2, 256},
        {kFormats[2], ActivationKind::kGptOss, 288}}) {
    LayerSpec spec = random().moe(sized(format, 128, 192), 6, activation, true);
    random().add_shared(spec, width);
    for (const int64_t tokens : {1, 5, 600}) {
      const Dtype dtype = width % 128 == 0 ? Dtype::kBf16 : Dtype::kFp16;
      expect_reference(spec, random_inputs(random(), spec, tokens, 2, dtype, Spread::kShard), 20);
    }
  }
}

TEST_P(DeviceTest, WhatCannotBeFusedSaysWhy) {
  const auto expect_refusal = [](const LayerSpec& spec, const char* cause) {
    EXPECT_THAT([&] { Layer(spec, backend()); }, ThrowsMessage<Error>(HasSubstr(cause)));
  };
  LayerSpec dense = activated(random(), sized(kFormats[0], 16, 32), ActivationKind::kSwiglu);
  dense.parts[1] = random().weight(sized(kFormats[0], 24, 32));
  expect_refusal(dense, "the gate has 16 outputs, but up has 24");
  dense.parts.pop_back();
  expect_refusal(dense, "needs a gate");

  LayerSpec moe = random().moe(sized(kFormats[0], 32, 64), 2, ActivationKind::kRelu2);
  moe.shared = {moe.parts[0], moe.down.value()};
  expect_refusal(moe, "not a stack of 2");
  moe.shared = {random().weight(sized(kFormats[2], 32, 64)),
                random().weight(sized(kFormats[2], 64, 32))};
  expect_refusal(moe, "can't be fused");
}

TEST_P(DeviceTest, SmallLayersFromLogitsGiveTheSameBits) {
  LayerSpec spec = random().moe(sized(kFormats[0], 32, 64), 40, ActivationKind::kSwiglu);
  random().add_shared(spec, 32);
  const Memory marks = upload_bytes<uint8_t>(backend(), std::array<uint8_t, 3>{1, 0, 2});
  for (const auto& [tokens, padded] :
       {std::pair{int64_t{1}, false}, {3, false}, {1, true}, {3, true}}) {
    const RouteStep options{.dtype = Dtype::kBf16,
                            .tokens = tokens,
                            .experts = 40,
                            .top_k = 3,
                            .padding = padded ? marks.get() : nullptr};
    const std::vector<float> logits = random().gaussian(tokens * 40, Dtype::kBf16);
    const Router apart(backend(), options, logits);
    route(apart.step, backend(), {});
    const Router fused(backend(), options, logits);
    const auto visit = [&](const Layer& layer, Trial& trial) {
      Call& call = trial.call();
      call.routing.ids = apart.step.ids;
      call.routing.weights = apart.step.weights;
      const std::vector<float> expected = run(layer, trial);
      trial.poison();
      backend().fill(fused.ids.get(), 0x7F, tokens * 3 * 4);
      backend().fill(fused.weights.get(), 0xFF, tokens * 3 * 4);
      call.route = fused.step;
      call.routing.ids = fused.step.ids;
      call.routing.weights = fused.step.weights;
      EXPECT_EQ(run(layer, trial), expected);
      EXPECT_EQ(fused.choices(backend(), tokens), apart.choices(backend(), tokens));
    };
    for_each_kernel(spec, random_inputs(random(), spec, tokens, 3, Dtype::kBf16), visit);
  }
}

// A GPU gives each of a few tokens a block, and each of many a warp.
TEST_P(DeviceTest, ATokenIsRoutedAlikeInAnyBatch) {
  constexpr int kFew = 12;
  constexpr int kMany = 1200;
  for (const auto& [experts, top_k, groups, top_groups] : {std::tuple{7, 7, 1, 1},
                                                           {128, 8, 1, 1},
                                                           {256, 8, 8, 4},
                                                           {512, 22, 1, 1},
                                                           {960, 32, 32, 2}}) {
    // After the usual tokens: many ties, all ties, and values that aren't numbers.
    std::vector<float> logits = random().gaussian(int64_t{kMany} * experts, Dtype::kBf16);
    for (int e = 0; e < experts; ++e) {
      logits[8 * experts + e] = std::round(logits[e]);
      logits[9 * experts + e] = 1;
      logits[10 * experts + e] = e % 3 == 0 ? -INFINITY : logits[e];
      logits[11 * experts + e] = e % 2 == 0 ? NAN : logits[e];
    }
    const Memory vector = upload(backend(), random().gaussian(experts), Dtype::kFp32);
    for (const Scoring scoring : {Scoring::kSoftmax, Scoring::kSigmoid, Scoring::kSqrtSoftplus}) {
      for (const float* bias :
           {static_cast<float*>(nullptr), reinterpret_cast<float*>(vector.get())}) {
        SCOPED_TRACE(
            fmt::format("{} experts, {}, bias {}", experts, name_of(scoring), bias != nullptr));
        Router router(backend(),
                      {.dtype = Dtype::kBf16,
                       .tokens = kMany,
                       .experts = experts,
                       .top_k = top_k,
                       .scoring = scoring,
                       .logit_bias = bias,
                       .correction_bias = bias,
                       .expert_scale = bias,
                       .groups = groups,
                       .top_groups = top_groups},
                      logits);
        route(router.step, backend(), {});
        const auto expected = router.choices(backend(), kFew);
        backend().fill(router.ids.get(), 0xFF, size_t{kFew} * top_k * 4);
        router.step.tokens = kFew;
        route(router.step, backend(), {});
        EXPECT_EQ(router.choices(backend(), kFew), expected);
      }
    }
  }
}

}  // namespace
}  // namespace anyfp4::core
