// A call allocates nothing, never waits for the host, keeps no state, and repeats to the bit.

#include <cstdlib>
#include <cstring>
#include <thread>

#include "device_test.h"
#include "harness/timing.h"

#if ANYFP4_WITH_CUDA
#include "harness/gpu.h"
#include "neighbours.h"
#endif

namespace anyfp4::core {
namespace {

using Work = std::function<void(void* stream)>;

// On a GPU, replays a graph of the work, whose capture fails if that allocates or waits.
std::function<void()> replayable([[maybe_unused]] const Backend& backend, const Work& work) {
#if ANYFP4_WITH_CUDA
  if (backend.device().is_gpu())
    return [graph = std::make_shared<Graph>(work)] { graph->replay(); };
#endif
  return [work] { work(nullptr); };
}

Work calling(const Layer& layer, Call call, int times = 1) {
  return [&layer, call, times](void* stream) mutable {
    call.queue.stream = stream;
    for (int i = 0; i < times; ++i) layer.run(call);
  };
}

template <typename T>
void overwrite(const Backend& backend, const void* array, const std::vector<T>& values,
               Dtype dtype) {
  backend.copy(const_cast<void*>(array), upload(backend, values, dtype).get(),
               values.size() * bytes_of(dtype));
}

void fill_input([[maybe_unused]] const Backend& backend, void* x, int count, uint16_t bits,
                [[maybe_unused]] void* stream) {
#if ANYFP4_WITH_CUDA
  if (backend.device().is_gpu()) return launch_slow_fill(x, count, bits, stream);
#endif
  std::fill_n(static_cast<uint16_t*>(x), count, bits);
}

// On two threads; on a GPU also on two streams, beside a kernel that holds half the SMs.
void side_by_side([[maybe_unused]] const Backend& backend, const Work& one, const Work& other) {
#if ANYFP4_WITH_CUDA
  if (backend.device().is_gpu()) {
    const std::array streams = {make_stream(), make_stream(), make_stream()};
    void* pinned = nullptr;
    check_cuda(cudaMallocHost(&pinned, sizeof(int)), "pinning");
    const Owned<void*> owner(pinned, cudaFreeHost);
    int* hold = static_cast<int*>(pinned);
    *hold = 1;
    launch_hog(hold, backend.device().sm_count, backend.device().shared_bytes_per_block,
               streams[2].get());
    {
      const std::jthread thread(other, streams[1].get());
      one(streams[0].get());
    }
    EXPECT_EQ(cudaStreamSynchronize(streams[0].get()), cudaSuccess);
    EXPECT_EQ(cudaStreamSynchronize(streams[1].get()), cudaSuccess);
    EXPECT_EQ(cudaStreamQuery(streams[2].get()), cudaErrorNotReady);
    *hold = 0;
    return synchronize(backend);
  }
#endif
  const std::jthread thread(other, nullptr);
  one(nullptr);
}

size_t hash_of(const std::vector<float>& values) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
}

TEST_P(DeviceTest, F1PaddingRowsDoNotReachOtherRows) {
  for (const LayerSpec& spec :
       {random().linear(sized(kFormats[2], 40, 96)),
        random().moe(sized(kFormats[0], 48, 80), 3, ActivationKind::kGptOss)}) {
    for (const Dtype dtype : dtypes()) {
      Inputs inputs = random_inputs(random(), spec, 8, 2, dtype);
      for_each_kernel(spec, inputs, [&](const Layer& layer, const Trial& trial) {
        std::vector<size_t> hashes;
        for (const float padding : {0.0F, NAN, INFINITY}) {
          std::fill(inputs.x.begin() + 5 * spec.inputs(), inputs.x.end(), padding);
          overwrite(backend(), trial.call().x, inputs.x, dtype);
          layer.run(trial.call());
          hashes.push_back(hash_of(trial.output(sample_tokens(5, 5))));
        }
        EXPECT_EQ(hashes, std::vector(3, hashes[0]));
      });
    }
  }
}

TEST_P(DeviceTest, F2ReplayWithNewRouting) {
  const LayerSpec spec = tagged(8);
  for (const int64_t tokens : kBatches) {
    const auto check = [&](const Layer& layer, const Trial& trial) {
      const auto replay = replayable(backend(), calling(layer, trial.call()));
      for (const int id : {0, 7}) {
        overwrite(backend(), trial.call().routing.ids, std::vector<int64_t>(tokens, id),
                  Dtype::kInt32);
        replay();
        expect_values(trial.output(), 32, Dtype::kBf16, {id + 1.0});
      }
    };
    for_each_kernel(spec, repeat(spec, {.ids = {0}, .weights = {1}}, tokens, Dtype::kBf16), check);
  }
}

TEST_P(DeviceTest, F2ReplayWithNewRandomData) {
  const LayerSpec spec = random().moe(sized(kFormats[0], 96, 2688), 16, ActivationKind::kRelu2);
  for (const int64_t tokens : kBatches) {
    const std::array batches = {random_inputs(random(), spec, tokens, 3, Dtype::kBf16),
                                random_inputs(random(), spec, tokens, 3, Dtype::kBf16)};
    Reference reference(spec, batches[1], 9);
    const Memory x = upload(backend(), batches[0].x, Dtype::kBf16);
    const Memory new_x = upload(backend(), batches[1].x, Dtype::kBf16);
    for_each_kernel(spec, batches[0], [&](const Layer& layer, const Trial& trial) {
      const Call& call = trial.call();
      const auto replay = replayable(backend(), calling(layer, call));
      for (const int i : {0, 1}) {
        backend().copy(const_cast<void*>(call.x), (i == 0 ? x : new_x).get(),
                       2 * batches[i].x.size());
        overwrite(backend(), call.routing.ids, batches[i].ids, Dtype::kInt32);
        overwrite(backend(), call.routing.weights, batches[i].weights, Dtype::kFp32);
        replay();
      }
      expect_match(reference, layer, trial);
    });
  }
}

TEST_P(DeviceTest, F3TwoStreams) {
  const LayerSpec spec = random().moe(sized(kFormats[0], 64, 128), 8, ActivationKind::kSwiglu);
  LayerSpec other_spec = random().linear(sized(kFormats[2], 200, 256));
  other_spec.precision = Precision::kA8;
  const Layer other(other_spec, backend());
  Trial other_trial(other, random_inputs(random(), other_spec, 9, 1, Dtype::kFp16));
  for_each_kernel(spec, random_inputs(random(), spec, 9, 2, Dtype::kBf16),
                  [&](const Layer& layer, const Trial& trial) {
                    const bool shares =
                        refusal(layer.plan(trial.call()).kernel(),
                                other.problem(9, 1, Dtype::kFp16), other.device()) == nullptr;
                    other_trial.call().kernel = shares ? trial.call().kernel : "";
                    const std::pair alone(run(layer, trial), run(other, other_trial));
                    trial.poison();
                    other_trial.poison();
                    side_by_side(backend(), calling(layer, trial.call(), 1000),
                                 calling(other, other_trial.call(), 1000));
                    EXPECT_EQ(std::pair(trial.output(), other_trial.output()), alone);
                  });
}

// Where one launch runs both GEMMs, jobs wait for others while half of its blocks can't start.
TEST_P(DeviceTest, F3MoreJobsThanFreeSms) {
  const LayerSpec spec = random().moe(sized(kFormats[0], 256, 512), 48, ActivationKind::kSwiglu);
  const Inputs inputs = random_inputs(random(), spec, 200, 4, Dtype::kBf16);
  const Layer other(spec, backend());
  const Trial other_trial(other, inputs);
  const int calls = on_gpu() ? 100 : 2;
  for_each_kernel(spec, inputs, [&](const Layer& layer, const Trial& trial) {
    const Kernel& kernel = layer.plan(trial.call()).kernel();
    if (on_gpu() && !is_named(kernel, "sm90_experts") && !is_persistent_on_blackwell(kernel)) {
      return;
    }
    const std::pair alone(run(layer, trial), run(other, other_trial));
    trial.poison();
    other_trial.poison();
    side_by_side(backend(), calling(layer, trial.call(), calls),
                 calling(other, other_trial.call(), calls));
    EXPECT_EQ(std::pair(trial.output(), other_trial.output()), alone);
  });
}

// Likewise where blocks wait for rows that others quantize.
TEST_P(DeviceTest, F3LaterRowsWithMoreBlocksThanFreeSms) {
  if (backend().device().image != "sm_90") GTEST_SKIP() << "needs an sm_90 GPU";
  LayerSpec spec = random().linear(sized(kFormats[2], 8192, 2048));
  spec.precision = Precision::kA8;
  const Layer layer(spec, backend());
  const Trial trial(layer, random_inputs(random(), spec, 3072, 1, Dtype::kBf16));
  const Trial other(layer, random_inputs(random(), spec, 2048, 1, Dtype::kFp16));
  ASSERT_GT(layer.plan(other.call()).first.later_tiles, 0);
  const std::pair alone(run(layer, trial), run(layer, other));
  trial.poison();
  other.poison();
  side_by_side(backend(), calling(layer, trial.call(), 100), calling(layer, other.call(), 150));
  EXPECT_TRUE(std::pair(trial.output(), other.output()) == alone);
}

TEST_P(DeviceTest, F4BackToBackWithTheKernelThatWritesX) {
  constexpr int kRounds = 100;
  // ReLU^2 returns n^2, which FP16 holds up to rounding.
  for (LayerSpec spec : {LayerSpec{.parts = {flat(16, 1)}}, tagged(1)}) {
    // With scales that are powers of two.
    spec.parts[0].experts[0].input_scale = 0;
    if (spec.down) spec.down->experts[0].input_scale = 0;
    Inputs all = repeat(spec, {.ids = {0}, .weights = {1}}, kRounds, Dtype::kFp16);
    for (int64_t i = 0; i < std::ssize(all.x); ++i) {
      const int64_t n = 1 + i / spec.inputs();
      all.x[i] = static_cast<float>(n);
    }
    Reference reference(spec, all);
    for (const int64_t tokens : kBatches) {
      const int64_t count = tokens * spec.inputs();
      const Memory out = backend().allocate(2 * count * kRounds);
      const auto check = [&](const Layer& layer, const Trial& trial) {
        // Row n - 1 is for round n. No sum here is inexact before it is rounded to FP16.
        const Expected& rounds = reference.at(layer.plan(trial.call()).arithmetic);
        for (const bool dependent_launch : {true, false}) {
          backend().fill(out.get(), 0xFF, 2 * count * kRounds);
          replayable(backend(), [&](void* stream) {
            Call call = trial.call();
            call.queue = {stream, dependent_launch};
            for (int n = 1; n <= kRounds; ++n) {
              fill_input(backend(), const_cast<void*>(call.x), static_cast<int>(count),
                         fp16_bits(static_cast<float>(n)), stream);
              call.out = out.get() + 2 * count * (n - 1);
              layer.run(call);
            }
          })();
          std::vector<uint16_t> bits(count * kRounds);
          backend().copy(bits.data(), out.get(), 2 * bits.size());
          for (int n = 1; n <= kRounds; ++n) {
            const uint16_t expected =
                fp16_bits(static_cast<float>(rounds.value[(n - 1) * spec.outputs()]));
            ASSERT_EQ(
                std::count(bits.begin() + count * (n - 1), bits.begin() + count * n, expected),
                count)
                << "round " << n;
          }
        }
      };
      for_each_kernel(spec, repeat(spec, {.ids = {0}, .weights = {1}}, tokens, Dtype::kFp16),
                      check);
    }
  }
}

// A GEMM may start before the kernel ahead of its sort has ended.
TEST_P(DeviceTest, F4BackToBackWithTheKernelThatWritesIds) {
  constexpr int kRounds = 20;
  const LayerSpec spec = tagged(1);
  for (const int64_t tokens : kBatches) {
    const int64_t count = tokens * spec.outputs();
    const Memory out = backend().allocate(2 * count * kRounds);
    const Memory ids = backend().allocate(4 * tokens);
    const auto check = [&](const Layer& layer, Trial& trial) {
      const uint16_t filled = fp16_bits(run(layer, trial)[0]);
      ASSERT_NE(filled, 0);
      backend().fill(out.get(), 0xFF, 2 * count * kRounds);
      replayable(backend(), [&](void* stream) {
        Call call = trial.call();
        call.queue.stream = stream;
        call.routing.ids = ids.get();
        call.routing.ids_dtype = Dtype::kInt32;
        for (int round = 0; round < kRounds; ++round) {
          // Ids of 0, and of -1.
          fill_input(backend(), ids.get(), static_cast<int>(2 * tokens), round % 2 * 0xFFFF,
                     stream);
          call.out = out.get() + 2 * count * round;
          layer.run(call);
        }
      })();
      std::vector<uint16_t> bits(count * kRounds);
      backend().copy(bits.data(), out.get(), 2 * bits.size());
      for (int round = 0; round < kRounds; ++round) {
        const auto first = bits.begin() + count * round;
        ASSERT_EQ(std::count(first, first + count, round % 2 == 0 ? filled : 0), count) << round;
      }
    };
    for_each_kernel(spec, repeat(spec, {.ids = {0}, .weights = {1}}, tokens, Dtype::kFp16), check);
  }
}

// Each call reads the last one's output, with other routing, in the same workspace.
TEST_P(DeviceTest, F4ChainedCallsEqualSeparateOnes) {
  const LayerSpec spec =
      random().moe(sized(kFormats[0], 64, 256), 16, ActivationKind::kGptOss, true);
  for (const int64_t tokens : kBatches) {
    const Inputs inputs = random_inputs(random(), spec, tokens, 4, Dtype::kBf16);
    std::vector<Memory> routings(12);
    for (Memory& ids : routings)
      ids = upload(backend(), random().expert_ids(tokens, 4, 16), Dtype::kInt32);
    const Memory spare = backend().allocate(2 * inputs.x.size());
    for_each_kernel(spec, inputs, [&](const Layer& layer, const Trial& trial) {
      const auto chain = [&](bool dependent_launch) {
        trial.poison();
        replayable(backend(), [&](void* stream) {
          Call call = trial.call();
          call.queue = {stream, dependent_launch};
          for (size_t i = 0; i < routings.size(); ++i) {
            call.routing.ids = routings[i].get();
            call.out = i % 2 == 0 ? spare.get() : trial.call().out;
            layer.run(call);
            call.x = call.out;
          }
        })();
        return trial.output();
      };
      EXPECT_TRUE(chain(true) == chain(false));
    });
  }
}

TEST_P(DeviceTest, G1TheSameBitsEveryTimeAndInAnotherProcess) {
  const LayerSpec spec = random().moe(sized(kFormats[0], 128, 128), 128, ActivationKind::kSwiglu);
  const char* parent_hashes = std::getenv("ANYFP4_TEST_HASHES");  // NOLINT(concurrency-mt-unsafe)
  std::string hashes;
  for_each_kernel(spec, random_inputs(random(), spec, 4097, 16, Dtype::kBf16),
                  [&](const Layer& layer, const Trial& trial) {
                    const size_t first = hash_of(run(layer, trial));
                    for (int i = 1; i < (parent_hashes == nullptr ? 100 : 1); ++i) {
                      ASSERT_EQ(hash_of(run(layer, trial)), first) << "run " << i;
                    }
                    hashes += fmt::format("{:x} ", first);
                  });
  // This style of death test runs the whole test again in a new process, up to the statement.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  // NOLINTBEGIN(concurrency-mt-unsafe)
  setenv("ANYFP4_TEST_HASHES", hashes.c_str(), 0);
  EXPECT_EXIT(std::_Exit(parent_hashes != nullptr && hashes == parent_hashes ? 0 : 1),
              testing::ExitedWithCode(0), "");
  unsetenv("ANYFP4_TEST_HASHES");
  // NOLINTEND(concurrency-mt-unsafe)
}

}  // namespace
}  // namespace anyfp4::core
