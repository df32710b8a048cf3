// Selection for every GPU, with none present.

#include "plan/planner.h"

#include <gmock/gmock.h>

#include "device_test.h"
#include "format/block_scaled.h"
#include "plan/explain.h"

namespace anyfp4::core {
namespace {

using testing::HasSubstr;
using testing::StartsWith;
using testing::ThrowsMessage;

constexpr std::array kCapabilities = {80, 86, 87, 89, 90, 100, 103, 110, 120, 121};

Problem linear(int64_t rows, int64_t columns, int64_t tokens) {
  return {.first = {Format::kNvfp4, 16, rows, columns}, .tokens = tokens};
}

Problem moe(int64_t hidden, int64_t intermediate, int64_t experts, int64_t top_k, int64_t tokens) {
  return {.first = {Format::kMxfp4, 32, 2 * intermediate, hidden},
          .down = {Format::kMxfp4, 32, hidden, intermediate},
          .experts = experts,
          .tokens = tokens,
          .top_k = top_k};
}

Problem in(Format format, Problem problem) {
  problem.first.format = problem.down.format = format;
  problem.first.block = problem.down.block = usual_block(format);
  return problem;
}

bool is_for(std::string_view kernel, int capability) {
  if (kernel.starts_with("cpu")) return false;
  if (kernel.starts_with("sm89")) return capability == 89 || capability >= 120;
  if (kernel.starts_with("sm90")) return capability == 90;
  if (kernel.starts_with("sm100")) return capability >= 100 && capability <= 110;
  return !kernel.starts_with("sm120") || capability >= 120;
}

// As a layer would have it, on the layout that it would get.
Report plan_of(Problem problem, Precision allowed, const Device& device) {
  problem.precision = allowed;
  problem.layout = default_layout(problem, device);
  return explain(problem, device);
}

void expect_fit(const Plan& plan, int limit) {
  for (const Launch& launch : {plan.first, plan.down}) {
    EXPECT_GT(launch.shared_bytes, 0);
    EXPECT_LE(launch.shared_bytes, limit) << launch.kernel->name;
    EXPECT_LE(launch.threads() * launch.kernel->registers, 65536) << launch.kernel->name;
  }
}

TEST(Planner, H1EveryPlanOfEveryKernelFits) {
  for (const int capability : kCapabilities) {
    const Device device = describe_gpu(capability, ANYFP4_ALL_IMAGES);
    for (int64_t tokens = 1; tokens < 40000; tokens += 1 + tokens / 3) {
      for (Problem problem : {linear(1, 16, tokens), linear(4096, 12288, tokens),
                              linear(10304, 2688, tokens), linear(202048, 5120, tokens),
                              moe(2048, 512, 512, 10, tokens), moe(4096, 14336, 8, 2, tokens)}) {
        problem.precision = Precision::kA4;
        for (const Kernel& kernel : all_kernels()) {
          const std::string_view name = kernel.name;
          if (!is_for(name, capability) ||
              (traits_of(kernel).serves == Serves::kMoeOnly && !problem.is_moe()) ||
              (name == "sm100_nvfp4_256x256" && problem.is_moe()))
            continue;
          if (!takes_batch(kernel, tokens, problem.top_k)) continue;
          problem.layout = traits_of(kernel).only_layout.value_or(Layout::kTiled);
          const Problem own =
              is_block_scaled(kernel.input) ? in(weight_format(kernel.input), problem) : problem;
          const bool large = name.starts_with("sm90") || name.starts_with("sm100");
          expect_fit(select_plan(own, device, name), large ? 232448 : 101376);
        }
      }
    }
  }
}

TEST(Planner, H1KernelsThatDoNotFitASmallerGpuAreRefused) {
  Device device = describe_gpu(86);
  device.shared_bytes_per_block = 49152;
  for (const int64_t tokens : {1, 8, 64, 8192}) {
    expect_fit(select_plan(linear(4096, 4096, tokens), device), 49152);
  }
  EXPECT_THAT([&] { select_plan(linear(4096, 4096, 8192), device, "sm80_prefill_256x128"); },
              ThrowsMessage<Error>(HasSubstr("more shared memory")));
}

TEST(Planner, H2EachGpuHasItsLimitAndAnImageThatItLoads) {
  for (const auto& [capability, limit, image] : {std::tuple{80, 166912, "sm_80"},
                                                 {86, 101376, "sm_80"},
                                                 {87, 166912, "sm_87"},
                                                 {89, 101376, "sm_80"},
                                                 {90, 232448, "sm_90"},
                                                 {100, 232448, "sm_100f"},
                                                 {103, 232448, "sm_100f"},
                                                 {110, 232448, "sm_110f"},
                                                 {120, 101376, "sm_120f"},
                                                 {121, 101376, "sm_120f"},
                                                 {130, 101376, "compute_90"}}) {
    const Device device = describe_gpu(capability, ANYFP4_ALL_IMAGES);
    EXPECT_EQ(device.shared_bytes_per_block, limit);
    EXPECT_EQ(device.image, image);
    EXPECT_THAT(select_plan(linear(4096, 4096, 1), device).kernel().name,
                StartsWith("sm80_decode"));
    EXPECT_THAT(select_plan(linear(4096, 4096, 512), device).kernel().name,
                StartsWith(capability == 90 ? "sm90_wgmma" : "sm80_prefill"));
  }
  EXPECT_EQ(image_for(121, "sm_120a"), "");
  EXPECT_EQ(image_for(110, "sm_100f"), "");
  EXPECT_EQ(image_for(87, "sm_80"), "");
}

TEST(Planner, TheCuda12BuildsImages) {
  constexpr const char* kImages = "sm_100f+sm_120f+sm_120a+compute_90";
  EXPECT_EQ(image_for(120, kImages), "sm_120a");
  EXPECT_EQ(image_for(121, kImages), "sm_120f");
  const Device thor = describe_gpu(101, kImages);
  EXPECT_EQ(thor.image, "compute_90");
  EXPECT_EQ(thor.name, "Jetson AGX Thor");
}

TEST(Planner, AProductGetsItsOwnRatesOrThoseOfItsKin) {
  for (const auto& [name, capability, sm_count, teraflops, gigabytes] :
       {std::tuple{"NVIDIA GeForce RTX 5090", 120, 170, 210, 1792},
        {"NVIDIA GeForce RTX 5080", 120, 85, 105, 896},
        {"NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 120, 188, 504, 1792},
        {"NVIDIA RTX 6000 Ada Generation", 89, 142, 362, 864},
        {"NVIDIA H200", 90, 132, 620, 4800},
        {"NVIDIA H100 80GB HBM3", 90, 132, 620, 3350},
        {"NVIDIA H20", 90, 66, 310, 1675},
        {"NVIDIA GB10", 121, 48, 125, 273}}) {
    const Device device = describe_product(name, capability, sm_count);
    EXPECT_EQ(device.name, name);
    EXPECT_DOUBLE_EQ(device.flops_per_us, teraflops * 1e6) << name;
    EXPECT_DOUBLE_EQ(device.bytes_per_us, gigabytes * 1e3) << name;
  }
}

TEST(Planner, H4ABuildWithoutTheGpusCodeSaysSo) {
  const Device device = describe_gpu(121, "sm_80+sm_90");
  EXPECT_FALSE(device.image_is_built);
  EXPECT_THAT(explain(linear(64, 64, 1), device)["notes"].dump(),
              HasSubstr("this build has no code for the GPU; it needs sm_120f"));
  EXPECT_THAT([] { select_plan(linear(64, 64, 1), describe_gpu(75)); },
              ThrowsMessage<Error>(HasSubstr("sm_80 or later")));
}

TEST(Planner, H5EveryOtherKernelHasAReason) {
  Problem problem = moe(2880, 2880, 128, 4, 64);
  problem.precision = Precision::kA8;
  problem.dtype = Dtype::kFp16;
  const Report usual = explain(problem, describe_gpu(86, ANYFP4_ALL_IMAGES));
  EXPECT_EQ(usual["precision"], "a16");
  EXPECT_THAT(usual["notes"].dump(), HasSubstr("a8 is allowed, but runs at 16 bits"));
  EXPECT_EQ(usual["rejected"].size(), all_kernels().size() - 2);
  EXPECT_THAT(usual["rejected"]["sm80_prefill_256x128"].dump(), HasSubstr("times as long"));

  problem.scale_span = 25;
  const Report wide = explain(problem, describe_gpu(120));
  EXPECT_EQ(wide["kernel"], "sm80_scalar");
  EXPECT_THAT(wide["rejected"]["sm80_decode_8"].dump(), HasSubstr("more than 2^24 apart"));
}

TEST(Planner, SaysWhereExpertsOutputsAreRounded) {
  for (const auto& [tokens, dtype, rounded] : {std::tuple{1, Dtype::kBf16, false},
                                               {4096, Dtype::kFp16, false},
                                               {4096, Dtype::kBf16, true}}) {
    Problem problem = moe(2880, 2880, 128, 4, tokens);
    problem.dtype = dtype;
    for (const int gpu : {80, 90}) {
      const Report plan = explain(problem, describe_gpu(gpu, ANYFP4_ALL_IMAGES));
      EXPECT_EQ(testing::Value(plan["notes"].dump(), HasSubstr("rounded to BF16")), rounded);
    }
  }
}

TEST(Planner, HopperUsesFp8WhereItIsAllowedFasterAndHoldsTheScales) {
  const Device hopper = describe_gpu(90, ANYFP4_ALL_IMAGES);
  Problem problem = linear(4096, 4096, 2048);
  const auto expect = [&](const char* precision, const char* note) {
    const Report plan = explain(problem, hopper);
    EXPECT_EQ(plan["precision"], precision);
    EXPECT_THAT(plan["notes"].dump(), HasSubstr(note));
  };
  expect("a16", "[]");
  EXPECT_THAT([&] { select_plan(problem, hopper, "sm90_fp8_128x256"); },
              ThrowsMessage<Error>(HasSubstr("allows only 16-bit")));
  problem.precision = Precision::kA8;
  problem.scale_span = 11;
  expect("a8", "are rounded to FP8");
  problem.precision = Precision::kA4;
  expect("a8", "a4 is allowed, but runs at 8 bits");
  problem.tokens = 1;
  expect("a16", "runs at 16 bits: that is estimated to be faster");
  problem.tokens = 2048;
  problem.lean = 601;
  expect("a16", "runs at 16 bits: the weights lean to one sign");
  EXPECT_EQ(explain(problem, describe_gpu(89, ANYFP4_ALL_IMAGES))["precision"], "a16");
  EXPECT_EQ(explain(problem, describe_gpu(120, ANYFP4_ALL_IMAGES))["precision"], "a8");
  EXPECT_EQ(select_plan(problem, hopper, "sm90_fp8_128x256").precision(), Precision::kA8);
  problem.lean = 0;
  problem.scale_span = 12;
  expect("a16", "runs at 16 bits: a row's scales lie more than 2^11 apart");
}

TEST(Planner, HoppersGemmQuantizesLaterTilesOnlyWhereItCanKeepAhead) {
  const auto later_tiles = [](Problem problem, Precision allowed = Precision::kA8) {
    problem.precision = allowed;
    return select_plan(problem, describe_gpu(90, ANYFP4_ALL_IMAGES)).first.later_tiles;
  };
  // Tiles have 256 tokens, and come in groups of four.
  EXPECT_EQ(later_tiles(linear(8192, 2048, 2048)), 4);
  EXPECT_EQ(later_tiles(linear(4096, 8192, 8192)), 24);  // The first wave reaches a second group.
  EXPECT_EQ(later_tiles(linear(8192, 2048, 1024)), 0);
  EXPECT_EQ(later_tiles(linear(2048, 4096, 8192)), 0);
  EXPECT_EQ(later_tiles(linear(8192, 512, 8192)), 0);
  EXPECT_EQ(later_tiles(linear(8192, 2048, 2048), Precision::kA16), 0);
}

TEST(Planner, AKernelIsRefusedOnEveryGpuThatItIsNotFor) {
  for (const int capability : kCapabilities) {
    for (const Kernel& kernel : all_kernels()) {
      EXPECT_EQ(device_refusal(kernel, describe_gpu(capability, ANYFP4_ALL_IMAGES)) == nullptr,
                is_for(kernel.name, capability))
          << kernel.name << " on " << capability;
    }
  }
}

TEST(Planner, NativeKernelsAwaitAdmission) {
  for (const int capability : {100, 103, 110, 120, 121}) {
    const Device device = describe_gpu(capability, ANYFP4_ALL_IMAGES);
    for (const auto& [format, allowed, input] :
         {std::tuple{Format::kNvfp4, Precision::kA4, "nvfp4"},
          {Format::kMxfp4, Precision::kA4, "mxfp4"},
          {Format::kMxfp4, Precision::kA8, "mxfp8"}}) {
      for (Problem problem :
           {in(format, linear(4096, 4096, 8192)), in(format, moe(2880, 2880, 32, 4, 8192))}) {
        const Report before = plan_of(problem, allowed, device);
        const Report after = plan_of(problem, allowed, after_tune(device));
        EXPECT_THAT(before["kernel"], StartsWith("sm8"));
        EXPECT_EQ(before["layout"], "tiled");
        EXPECT_EQ(before["kernel_after_tune"], after["kernel"]);
        const std::string family = capability >= 120 ? "^sm120_tiled_" : "^sm100_(tmem_)?";
        EXPECT_THAT(after["kernel"], testing::ContainsRegex(family + input));
        EXPECT_EQ(after["layout"], capability >= 120 ? "tiled" : "blackwell");
        // Decode reads the same copy at 16 bits.
        for (problem.tokens = 1; problem.tokens <= 16; ++problem.tokens) {
          EXPECT_EQ(plan_of(problem, allowed, after_tune(device))["precision"], "a16");
        }
      }
    }
    const Report waiting = plan_of(linear(4096, 4096, 8192), Precision::kA4, device);
    EXPECT_THAT(waiting["notes"].dump(), HasSubstr("await admission by `anyfp4 tune`"));
  }
}

TEST(Planner, LargeLinearLayersGetPairsOfSmsWithTheGroupedGemmBehindThem) {
  for (const int capability : {100, 103, 110}) {
    Device device = after_tune(describe_gpu(capability, ANYFP4_ALL_IMAGES));
    const auto kernel_for = [&](const Problem& problem) {
      return plan_of(problem, Precision::kA4, device)["kernel"];
    };
    EXPECT_EQ(kernel_for(linear(7168, 7168, 8192)), "sm100_nvfp4_256x256");
    device.tuning[find_kernel("sm100_nvfp4_256x256")] = {Verdict::kDropped, "it hung"};
    EXPECT_EQ(kernel_for(linear(7168, 7168, 8192)), "sm100_nvfp4_128x128");
  }
}

Device without_persistent_kernels(int capability) {
  Device device = after_tune(describe_gpu(capability, ANYFP4_ALL_IMAGES));
  for (const Kernel& kernel : all_kernels()) {
    if (is_persistent_on_blackwell(kernel)) device.tuning[kernel] = {Verdict::kDropped, "it hung"};
  }
  return device;
}

TEST(Planner, OtherNativeKernelsStandBehindThePersistentOnes) {
  for (const auto& [capability, family] : {std::pair{110, "sm100_nvfp4"}, {120, "sm120_nvfp4"}}) {
    const Report plan = plan_of(in(Format::kNvfp4, moe(2048, 768, 128, 8, 8192)), Precision::kA4,
                                without_persistent_kernels(capability));
    EXPECT_THAT(plan["kernel"], StartsWith(family));
    EXPECT_EQ(plan["layout"], "blackwell");
  }
}

TEST(Planner, Tcgen05TakesPrefillAt16Bits) {
  const Device thor = describe_gpu(110, ANYFP4_ALL_IMAGES);
  for (const Problem& problem : {linear(4096, 4096, 8192), moe(2880, 2880, 32, 4, 8192)}) {
    EXPECT_TRUE(awaits_admission(problem, thor));
    EXPECT_EQ(plan_of(problem, Precision::kA16, after_tune(thor))["kernel"], "sm100_tmem_256x192");
  }
}

TEST(Planner, AnSm120KernelForcedOnATiledLayerBecomesATiledOne) {
  Problem problem = in(Format::kMxfp4, linear(4096, 4096, 64));
  problem.precision = Precision::kA4;
  const Device device = describe_gpu(120, ANYFP4_ALL_IMAGES);
  EXPECT_EQ(explain(problem, device, "sm120_mxfp8_128x32")["kernel"], "sm120_tiled_mxfp8_256x128");
  problem.layout = Layout::kBlackwell;
  EXPECT_EQ(explain(problem, device, "sm120_mxfp8_128x32")["kernel"], "sm120_mxfp8_128x32");
}

TEST(Planner, OnlyLayersThatANativeKernelTakesGetItsLayout) {
  const Device device = without_persistent_kernels(120);
  Problem problem = linear(4096, 4096, 8192);
  EXPECT_EQ(plan_of(problem, Precision::kA16, device)["layout"], "tiled");
  // No MMA takes NVFP4 with FP8, or NVFP4 in blocks of 32.
  EXPECT_THAT(plan_of(problem, Precision::kA8, device)["kernel"], StartsWith("sm89_fp8"));
  problem.first.block = 32;
  EXPECT_THAT(plan_of(problem, Precision::kA4, device)["kernel"], StartsWith("sm89_fp8"));
  Problem mixed = moe(2880, 2880, 32, 4, 8192);
  mixed.down = {Format::kNvfp4, 16, 2880, 2880};
  EXPECT_EQ(plan_of(mixed, Precision::kA4, device)["layout"], "tiled");
}

TEST(Planner, H4ABuildWithoutANativeKernelsCodeSaysSo) {
  const auto expect = [](const Device& device, const char* note) {
    const Report plan = plan_of(linear(4096, 4096, 8192), Precision::kA4, after_tune(device));
    EXPECT_EQ(plan["precision"], "a16");
    EXPECT_THAT(plan["notes"].dump(), HasSubstr(note));
  };
  expect(describe_gpu(100, ANYFP4_ALL_IMAGES, false), "this build was made without CUTLASS");
  expect(describe_gpu(120, "sm_90+compute_90"), "no kernel with fewer for this device");
  expect(describe_gpu(130, ANYFP4_ALL_IMAGES), "no kernel with fewer for this device");
}

TEST(Planner, ADroppedKernelIsReplaced) {
  Device device = after_tune(describe_gpu(120, ANYFP4_ALL_IMAGES));
  for (const int64_t tokens : {1, 8192}) {
    const std::string first = plan_of(linear(4096, 4096, tokens), Precision::kA4, device)["kernel"];
    for (const Kernel& kernel : all_kernels()) {
      if (kernel.name == first) device.tuning[kernel] = {Verdict::kDropped, "it trapped"};
    }
    const Report plan = plan_of(linear(4096, 4096, tokens), Precision::kA4, device);
    EXPECT_EQ(plan["rejected"][first], "`anyfp4 tune` dropped it: it trapped");
    EXPECT_THAT(plan["kernel"], StartsWith(tokens == 1 ? "sm80_" : "sm120_tiled_nvfp4"));
    EXPECT_NE(plan["kernel"], "sm80_scalar");
  }
}

TEST(Planner, TimingsCorrectOnlyLargeErrors) {
  KernelRecord record{Verdict::kPassed, "", {{16, 16, 1, 11, 10}, {4096, 4096, 1, 40, 10}}};
  EXPECT_EQ(correction({}, 100), 1);
  EXPECT_EQ(correction(record, 1), 1);
  EXPECT_NEAR(correction(record, 256), std::sqrt(1.1 * 4) / std::exp(0.2), 1e-9);
  EXPECT_NEAR(correction(record, 1e6), 4 / std::exp(0.2), 1e-9);

  // A native kernel that turned out slow isn't used.
  Device device = describe_gpu(100, ANYFP4_ALL_IMAGES);
  record.timings.back().us = 1000;
  for (const Kernel& kernel : all_kernels()) {
    if (needs_admission(kernel)) device.tuning[kernel] = record;
  }
  EXPECT_EQ(plan_of(linear(4096, 4096, 8192), Precision::kA4, device)["precision"], "a16");
}

TEST(Planner, AnMoeGetsTheKernelsMadeForIt) {
  for (const int capability : kCapabilities) {
    const Device device = describe_gpu(capability, ANYFP4_ALL_IMAGES);
    const Plan lone = select_plan(moe(1024, 2688, 512, 22, 1), device);
    EXPECT_STREQ(lone.kernel().name, "sm80_per_slot");
    EXPECT_FALSE(lone.sorts);
    EXPECT_TRUE(lone.down.k_blocks == 1 || capability >= 90);
    EXPECT_THAT(select_plan(moe(2048, 768, 128, 8, 4096), device).kernel().name,
                StartsWith(capability == 90 ? "sm90_experts" : "sm80_prefill"));
  }
  // Code for SM80 has no clusters, whatever runs it.
  EXPECT_EQ(select_plan(moe(1024, 2688, 512, 22, 1), describe_gpu(90, "compute_80")).down.k_blocks,
            1);
  const Device hopper = describe_gpu(90, ANYFP4_ALL_IMAGES);
  EXPECT_FALSE(select_plan(moe(2048, 768, 128, 8, 4), hopper).sorts);
  EXPECT_STREQ(select_plan(moe(2048, 768, 128, 33, 1), hopper).kernel().name, "sm80_decode_2");
  EXPECT_THAT([&] { select_plan(linear(64, 64, 1), hopper, "sm80_per_slot"); },
              ThrowsMessage<Error>(HasSubstr("it is for MoE layers")));
}

TEST(Planner, AHopperLinearKernelForcedOnAnMoeBecomesTheNearestExpertsKernel) {
  const Device hopper = describe_gpu(90, ANYFP4_ALL_IMAGES);
  Problem problem = moe(2048, 768, 128, 8, 64);
  problem.precision = Precision::kA8;
  for (const auto& [forced, runs] : {std::pair{"sm90_wgmma_64x32", "sm90_experts_256x80"},
                                     {"sm90_wgmma_192x128", "sm90_experts_256x112"},
                                     {"sm90_wgmma_128x192", "sm90_experts_192x192"},
                                     {"sm90_fp8_256x32", "sm90_fp8_experts_256x80"},
                                     {"sm90_fp8_128x256", "sm90_fp8_experts_128x288"}}) {
    const Report plan = explain(problem, hopper, forced);
    EXPECT_EQ(plan["kernel"], runs);
    EXPECT_EQ(plan["rejected"][forced], "the experts kernels replace it for an MoE");
  }
  problem.precision = Precision::kA16;
  EXPECT_THAT([&] { select_plan(problem, hopper, "sm90_fp8_64x64"); },
              ThrowsMessage<Error>(HasSubstr("sm90_fp8_64x64 can't run this")));
}

TEST(Planner, AShardIsPlannedForItsShareOfTheSlots) {
  const Device hopper = describe_gpu(90, ANYFP4_ALL_IMAGES);
  Problem problem = moe(7168, 2048, 32, 8, 1024);
  EXPECT_STREQ(select_plan(problem, hopper).kernel().name, "sm90_experts_192x192");
  problem.routed_experts = 256;
  EXPECT_STREQ(select_plan(problem, hopper).kernel().name, "sm90_experts_256x80");
}

}  // namespace
}  // namespace anyfp4::core
