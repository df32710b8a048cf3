// Whatever routing arrays hold, memory stays safe and each valid slot counts exactly once.

#include "device_test.h"
#include "format/names.h"
#include "harness/timing.h"

namespace anyfp4::core {
namespace {

// The Python tests compare each router with a reference. This one is for the sanitizers.
TEST_P(DeviceTest, SmallLayersRouteFromLogits) {
  // More experts and groups than the kernel keeps, with the best last.
  constexpr int kExperts = 1200;
  constexpr int kTokens = 5;
  std::vector<float> logits(size_t{kTokens} * kExperts);
  for (size_t i = 0; i < logits.size(); ++i) logits[i] = static_cast<float>(i % kExperts) / 256;
  const Memory memory = upload(backend(), logits, Dtype::kFp32);
  std::array<std::array<int32_t, 3>, kTokens> ids{};
  const Memory ids_memory = backend().allocate(sizeof(ids));
  const Memory weights = backend().allocate(sizeof(ids));
  route({.logits = memory.get(),
         .tokens = kTokens,
         .experts = kExperts,
         .top_k = 3,
         .groups = 150,
         .top_groups = 2,
         .ids = reinterpret_cast<int32_t*>(ids_memory.get()),
         .weights = reinterpret_cast<float*>(weights.get())},
        backend(), {});
  synchronize(backend());
  backend().copy(ids.data(), ids_memory.get(), sizeof(ids));
  for (const auto& row : ids) EXPECT_EQ(row, (std::array{1199, 1198, 1197}));
}

// Likewise. No size is a whole tile, and a warp has a second turn.
TEST_P(DeviceTest, SmallLayersOfARouter) {
  constexpr int kTokens = 19;
  constexpr int kExperts = 11;
  constexpr int kInputs = 2056;
  const auto rows_of_their_number = [&](int rows, int columns) {
    std::vector<float> values;
    for (int row = 0; row < rows; ++row)
      values.insert(values.end(), columns, static_cast<float>(row));
    return upload(backend(), values, Dtype::kBf16);
  };
  const Memory x = rows_of_their_number(kTokens, kInputs);
  const Memory weight = rows_of_their_number(kExperts, kInputs);
  const Memory bias = rows_of_their_number(kExperts, 1);
  std::array<std::array<float, kExperts>, kTokens> logits{};
  const Memory memory = backend().allocate(sizeof(logits));
  find_logits({.x = x.get(),
               .weight = weight.get(),
               .bias = bias.get(),
               .tokens = kTokens,
               .experts = kExperts,
               .inputs = kInputs,
               .logits = memory.get(),
               .logits_dtype = Dtype::kFp32},
              backend(), {});
  synchronize(backend());
  backend().copy(logits.data(), memory.get(), sizeof(logits));
  for (int token = 0; token < kTokens; ++token) {
    for (int expert = 0; expert < kExperts; ++expert) {
      EXPECT_EQ(logits.at(token).at(expert), expert * (token * kInputs + 1));
    }
  }
}

TEST_P(DeviceTest, D1EmptySlots) {
  const LayerSpec spec = tagged(4);
  expect_rows(spec, {.ids = {1, -1, 3, -1}, .weights = {0.25}}, {1.5});
  expect_rows(spec, {.ids = {-1, -1}, .weights = {0.25}}, {0});
  expect_rows(spec, {.ids = {4, 2, INT32_MIN, INT32_MAX}, .weights = {NAN, 1, INFINITY}}, {3});
}

TEST_P(DeviceTest, D1RepeatedExpertsCountEachTime) {
  expect_rows(tagged(2), {.ids = {1, 1, 0, 1, 1}, .weights = {0.25}}, {2.25});
}

TEST_P(DeviceTest, IdsAndWeightsOfEveryType) {
  const LayerSpec spec = random().moe(sized(kFormats[0], 32, 48), 5, ActivationKind::kSwiglu);
  for (const Dtype weights_dtype : {Dtype::kBf16, Dtype::kFp16, Dtype::kFp32}) {
    for (const int64_t tokens : {1, 9}) {
      Inputs inputs = random_inputs(random(), spec, tokens, 3, Dtype::kFp16);
      inputs.weights = random().expert_weights(tokens, 3, weights_dtype);
      inputs.weights_dtype = weights_dtype;
      inputs.ids_dtype = Dtype::kInt64;
      inputs.ids[1] += int64_t{1} << 32;  // a valid id, if its upper half were dropped
      expect_reference(spec, inputs);
    }
  }
}

TEST_P(DeviceTest, D2ExpertParallelRanks) {
  Token token{.ids = {1, 6, 3, 7, 8, -2}, .weights = {0.25}};
  token.expert_map = {0, 1, 2, 3, -1, -1, -1, -1};
  expect_rows(tagged(4), token, {1.5});
  token.expert_map = {-1, -1, -1, 4, 0, 1, 2, 3};  // 4 is no local expert either
  expect_rows(tagged(4, 4), token, {3.75});
}

TEST_P(DeviceTest, D3AllTokensOnOneExpert) {
  const LayerSpec spec = tagged(256);
  for_each_kernel(
      spec, repeat(spec, {.ids = {255}, .weights = {1}}, 20000, Dtype::kBf16),
      [](auto& layer, auto& trial) { expect_values(run(layer, trial), 32, Dtype::kBf16, {256}); });
}

// On either side of where blocks stop searching for their slots, of where a sort is no longer
// short, and of where it takes several blocks.
TEST_P(DeviceTest, SkewedRoutingAtEverySchedule) {
  const LayerSpec spec = random().moe(sized(kFormats[0], 16, 32), 7, ActivationKind::kSwiglu, true);
  for (const Spread spread : {Spread::kZipf, Spread::kOneExpert, Spread::kShard}) {
    for (const int64_t tokens : {2, 16, 17, 32, 33, 512, 513, 2048, 2049}) {
      SCOPED_TRACE(name_of(spread));
      expect_reference(spec, random_inputs(random(), spec, tokens, 2, Dtype::kBf16, spread));
    }
  }
}

TEST_P(DeviceTest, ASortOfAsManyExpertsAsThreadsOrMore) {
  for (const auto& [experts, tokens] :
       {std::pair{1024, 256}, {1025, 256}, {1500, 1300}, {2100, 1300}}) {
    const LayerSpec spec =
        random().moe(sized(kFormats[0], 16, 16), experts, ActivationKind::kRelu2);
    expect_reference(spec, random_inputs(random(), spec, tokens, 4, Dtype::kBf16));
  }
}

TEST_P(DeviceTest, D4WhereTheRouterWeightGoes) {
  LayerSpec spec = tagged(4);
  const Token token{.ids = {2}, .weights = {0.5}};
  expect_rows(spec, token, {1.5});
  spec.moe.routed_scale = 2.5;
  expect_rows(spec, token, {3.75});
  spec.moe.routed_scale = 1;
  spec.moe.weights_on_input = true;
  expect_rows(spec, token, {0.75});
}

}  // namespace
}  // namespace anyfp4::core
