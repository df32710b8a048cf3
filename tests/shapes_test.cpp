// There is no list of allowed sizes, padding never shows, and offsets are 64-bit.

#include <gmock/gmock.h>

#include <numeric>

#include "device_test.h"
#include "format/block_scaled.h"
#include "harness/timing.h"

namespace anyfp4::core {
namespace {

// Reaches every kernel, with ragged edges and a wrapped pipeline, in seconds under a sanitizer.
TEST_P(DeviceTest, SmallLayersOfEveryFormat) {
  for (const WeightShape& format : {kFormats[0], kFormats[2]}) {
    LayerSpec linear = random().linear(sized(format, 41, 1024 + 64 + format.block), true);
    linear.parts[0].experts[0].pre_quant_scale = random().gaussian(linear.inputs());
    const LayerSpec moe = random().moe(sized(format, 32, 96), 3, ActivationKind::kGptOss, true);
    for (const Dtype dtype : dtypes()) {
      const bool bf16 = dtype == Dtype::kBf16;
      expect_reference(linear, random_inputs(random(), linear, bf16 ? 67 : 3, 1, dtype));
      expect_reference(moe, random_inputs(random(), moe, bf16 ? 1 : 11, 2, dtype));
    }
  }
}

// For the sanitizers too: a cluster for one token, and a sort in several blocks with several jobs
// to an SM.
TEST_P(DeviceTest, SmallLayersOfEverySchedule) {
  const LayerSpec deep =
      random().moe(sized(kFormats[0], 1056, 32), 3, ActivationKind::kRelu2, true);
  const LayerSpec many = random().moe(sized(kFormats[0], 16, 16), 400, ActivationKind::kSwiglu);
  for (const auto& [spec, tokens] : {std::pair{deep, 2}, {many, 2100}}) {
    const Inputs inputs = random_inputs(random(), spec, tokens, 2, Dtype::kBf16);
    Reference reference(spec, inputs);
    for_each_kernel(spec, inputs, [&](const Layer& layer, const Trial& trial) {
      const Kernel& kernel = layer.plan(trial.call()).kernel();
      const bool has_own_schedule = is_named(kernel, "sm100") || is_persistent_on_blackwell(kernel);
      if (on_gpu() && traits_of(kernel).serves != Serves::kMoeOnly && !has_own_schedule) return;
      layer.run(trial.call());
      expect_match(reference, layer, trial);
    });
  }
}

// Expert e has 7 e + 1 tokens, which reaches every width of MMA and up to three tiles of 192. The
// rows leave some jobs a warpgroup short, and the last warpgroup a few strips.
TEST_P(DeviceTest, ExpertsOfEveryWidth) {
  constexpr int kExperts = 57;
  for (const auto& [format, activation, dtype] :
       {std::tuple{kFormats[0], ActivationKind::kGptOss, Dtype::kBf16},
        {kFormats[2], ActivationKind::kRelu2, Dtype::kFp16}}) {
    const LayerSpec spec = random().moe(sized(format, 224, 288), kExperts, activation, true);
    std::vector<int64_t> ids;
    for (int expert = 0; expert < kExperts; ++expert) ids.insert(ids.end(), 7 * expert + 1, expert);
    Inputs inputs = random_inputs(random(), spec, std::ssize(ids), 1, dtype);
    inputs.ids = ids;
    Reference reference(spec, inputs);
    for_each_kernel(spec, inputs, [&](const Layer& layer, const Trial& trial) {
      const Kernel& kernel = layer.plan(trial.call()).kernel();
      const bool one_width = is_block_scaled(kernel.input) && !is_persistent_on_blackwell(kernel);
      if (on_gpu() && (kernel.tokens < 32 || one_width)) return;
      layer.run(trial.call());
      expect_match(reference, layer, trial);
    });
  }
}

// Quantizing jobs read a row in batches of two or three pieces of 256 columns.
TEST_P(DeviceTest, IntermediatesOfEveryCountOfPieces) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU quantizes nothing";
  for (const int64_t width : {96, 512, 544, 768, 928, 1056, 1536, 1568}) {
    const bool odd = width / 32 % 2 == 1;
    for (const WeightShape& format : {kFormats[0], kFormats[2]}) {
      const LayerSpec spec = random().moe(sized(format, width, 64), 3, ActivationKind::kSwiglu);
      const Dtype dtype = odd == (format.block == 16) ? Dtype::kBf16 : Dtype::kFp16;
      expect_reference(spec, random_inputs(random(), spec, 40, 2, dtype), 3);
    }
  }
}

TEST_P(DeviceTest, ExpertsWhoseGemmsDifferInFormat) {
  LayerSpec spec = random().moe(sized(kFormats[1], 96, 160), 4, ActivationKind::kSwiglu);
  for (const WeightShape& format : {kFormats[0], kFormats[2]}) {
    spec.down = random().weight(sized(format, 160, 96), 4);
    for (const int64_t tokens : {1, 64}) {
      expect_reference(spec, random_inputs(random(), spec, tokens, 2, Dtype::kBf16));
    }
  }
}

TEST_P(DeviceTest, C1ManyExpertsAndAWideTopK) {
  Token token{.ids = std::vector<int64_t>(22), .weights = {1.0F / 32}};
  std::iota(token.ids.begin(), token.ids.end(), 490);
  expect_rows(tagged(512), token, {344.78125});

  const LayerSpec spec = random().moe(sized(kFormats[0], 2688, 1024), 24, ActivationKind::kRelu2);
  for (const int64_t tokens : kBatches) {
    expect_reference(spec, random_inputs(random(), spec, tokens, 22, Dtype::kBf16), 3);
  }
}

TEST_P(DeviceTest, C2OddExpertCounts) {
  expect_rows(tagged(60), {.ids = {59, 32, 0}, .weights = {0.5, 0.25, 0.25}}, {38.5});
  // The last has more experts than the sort counts in shared memory.
  for (const int64_t experts : {1, 36, 384, 896, 2500}) {
    const LayerSpec spec = tagged(experts);
    for (const int64_t top_k : {int64_t{1}, int64_t{6}, int64_t{10}, experts}) {
      for (const int64_t tokens : kBatches) {
        if (top_k > experts || top_k * tokens > 60000) continue;
        expect_reference(spec, random_inputs(random(), spec, tokens, top_k, Dtype::kBf16), 9);
      }
    }
  }
}

TEST_P(DeviceTest, C3WidthsLeftByTensorParallelism) {
  for (const WeightShape& up : {sized(kFormats[2], 160, 2880), sized(kFormats[1], 352, 2880),
                                sized(kFormats[0], 464, 2880)}) {
    const LayerSpec spec = random().moe(up, 4, ActivationKind::kSwiglu);
    for (const int64_t tokens : kBatches) {
      expect_reference(spec, random_inputs(random(), spec, tokens, 2, dtypes()[tokens % 2]), 12);
    }
  }
}

TEST_P(DeviceTest, C4RaggedDenseSizes) {
  for (const int64_t rows : {1, 24, 130}) {
    for (const int columns : {16, 48, 80}) {
      expect_rows({.parts = {flat(columns, 1, rows)}}, {}, {1.0 * columns});
    }
  }
}

TEST_P(DeviceTest, C5NoWork) {
  for (const LayerSpec& spec : {LayerSpec{.parts = {flat(16, 1)}}, tagged(4)}) {
    const Layer layer(spec, backend());
    for (const std::string_view kernel :
         kernels(layouts().front(), Precision::kA16, spec.down.has_value(), 0, 1))
      EXPECT_NO_THROW(layer.run({.kernel = kernel}));
    EXPECT_NO_THROW(synchronize(backend()));
  }
  expect_rows(tagged(2), {.ids = {0, 1}, .weights = {1}, .expert_map = {-1, -1, 0, 1}}, {0});
}

TEST_P(DeviceTest, C6ViewsOfInputAndOutput) {
  const LayerSpec spec{.parts = {flat(16, 1, 13)}};
  for (const int64_t tokens : kBatches) {
    // NaNs lie between the rows of x, and the output is an odd window on a wider array.
    std::vector<float> wide(tokens * 40, NAN);
    for (int64_t row = 0; row < tokens; ++row) std::fill_n(&wide[row * 40], 16, 1);
    const Memory x = upload(backend(), wide, Dtype::kBf16);
    const auto check = [&](const Layer& layer, const Trial& trial) {
      std::vector<uint16_t> bits(tokens * 19);
      const Memory out = upload(backend(), std::vector<float>(bits.size(), 7), Dtype::kBf16);
      Call call = trial.call();
      call.x = x.get();
      call.x_stride = 40;
      call.out = out.get() + 2;
      call.out_stride = 19;
      layer.run(call);
      synchronize(backend());
      backend().copy(bits.data(), out.get(), 2 * bits.size());
      for (size_t i = 0; i < bits.size(); ++i) {
        ASSERT_EQ(bf16_value(bits[i]), i % 19 >= 1 && i % 19 <= 13 ? 16 : 7) << "element " << i;
      }
    };
    for_each_kernel(spec, repeat(spec, {}, tokens, Dtype::kBf16), check);
  }
}

TEST_P(DeviceTest, C6InputThatStartsTwoBytesIntoABuffer) {
  const LayerSpec spec{.parts = {flat(16, 1)}};
  const Memory x = upload(backend(), std::vector<float>(9 * 16 + 1, 1), Dtype::kBf16);
  for_each_kernel(spec, repeat(spec, {}, 9, Dtype::kBf16), [&](const Layer& layer, Trial& trial) {
    trial.call().x = x.get() + 2;
    if (on_gpu()) {
      EXPECT_THAT([&] { run(layer, trial); },
                  testing::ThrowsMessage<Error>(testing::HasSubstr("multiple of 16 bytes")));
    } else {
      expect_values(run(layer, trial), 16, Dtype::kBf16, {16});
    }
  });
}

TEST_P(DeviceTest, C7OutputPastTwoToThe31Elements) {
  const LayerSpec spec{.parts = {flat(16, 1, 34816)}};
  for_each_kernel(spec, repeat(spec, {}, 61681, Dtype::kBf16), [](auto& layer, auto& trial) {
    layer.run(trial.call());
    expect_values(trial.output(sample_tokens(61681, 5)), 34816, Dtype::kBf16, {16});
  });
}

TEST_P(DeviceTest, C7WeightsPastTwoToThe31Bytes) {
  const LayerSpec spec = random().moe(sized(kFormats[0], 3072, 4096), 384, ActivationKind::kRelu2);
  Inputs inputs = random_inputs(random(), spec, 2, 1, Dtype::kBf16);
  inputs.ids = {383, 0};
  expect_reference(spec, inputs);
}

}  // namespace
}  // namespace anyfp4::core
