// The model that fits on disk fits in memory.

#include <malloc.h>

#include <thread>

#include "device_test.h"

#if ANYFP4_WITH_CUDA
#include "cuda/runtime.h"
#endif

namespace anyfp4::core {
namespace {

// Host and device together, since on some machines they are one pool.
double bytes_in_use([[maybe_unused]] bool on_gpu) {
  const struct mallinfo2 host = mallinfo2();
  size_t free = 0;
  size_t total = 0;
#if ANYFP4_WITH_CUDA
  if (on_gpu) check_cuda(cudaMemGetInfo(&free, &total), "measuring memory");
#endif
  return static_cast<double>(host.uordblks + host.hblkhd + total - free);
}

TEST_P(DeviceTest, I2LoadingTakesLittleMoreThanTheFile) {
  for (const WeightShape& format : {kFormats[0], kFormats[2]}) {
    const LayerSpec spec = random().moe(sized(format, 1024, 1024), 64, ActivationKind::kSwiglu);
    const double on_disk = 3.0 * 64 * 1024 * 1024 * (format.block == 16 ? 0.5625 : 0.53125);
    const Layer kernels_are_loaded(random().linear(sized(format, 16, 32)), backend());
    const bool gpu = on_gpu();
    const double before = bytes_in_use(gpu);
    double peak = 0;
    std::vector<Layer> layers;
    {
      const std::jthread watcher([&](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          peak = std::max(peak, bytes_in_use(gpu) - before);
          std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
      });
      while (layers.size() < 8) layers.emplace_back(spec, backend());
    }
    const double resident = bytes_in_use(gpu) - before;
    EXPECT_GE(resident, 8 * on_disk);
    EXPECT_LE(resident, 1.05 * 8 * on_disk);
    EXPECT_LE(peak, resident + on_disk);
  }
}

TEST_P(DeviceTest, I2MemoryDoesNotGrowOverManyCalls) {
  const Layer layer(tagged(4), backend());
  const Trial trial(layer, repeat(tagged(4), {.ids = {3}, .weights = {1}}, 1, Dtype::kBf16));
  // A driver takes memory once for a queue that runs full.
  for (int call = 0; call < 10'000; ++call) layer.run(trial.call());
  trial.output();
  const double before = bytes_in_use(on_gpu());
  for (int call = 0; call < 100'000; ++call) layer.run(trial.call());
  expect_values(trial.output(), 32, Dtype::kBf16, {4});
  EXPECT_LT(bytes_in_use(on_gpu()) - before, 100'000) << "a byte or more for each call";
}

TEST_P(DeviceTest, RunningOutOfMemoryLeavesTheDeviceUsable) {
  try {
    backend().allocate(size_t{1} << 60);
    FAIL();
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), ANYFP4_OUT_OF_MEMORY);
  } catch (const std::bad_alloc&) {
    EXPECT_FALSE(on_gpu());
  }
  const Layer layer(tagged(4), backend());
  const Trial trial(layer, repeat(tagged(4), {.ids = {3}, .weights = {1}}, 1, Dtype::kBf16));
  expect_values(run(layer, trial), 32, Dtype::kBf16, {4});
}

TEST(Memory, PackingAddsUnderFivePercentToPublishedShapes) {
  for (const auto& [rows, columns] : {std::pair{4096, 4096},
                                      {57344, 8192},
                                      {1536, 2048},
                                      {2048, 768},
                                      {2048, 512},
                                      {5760, 2880},
                                      {2880, 2880},
                                      {1024, 2688},
                                      {2816, 704}}) {
    for (const WeightShape& format : kFormats) {
      const WeightShape shape = sized(format, rows, columns);
      for (const Layout layout : {Layout::kTiled, Layout::kPanel}) {
        EXPECT_LE(100 * packed_bytes(layout, shape, 1), 105 * shape.stored_bytes());
      }
    }
  }
}

TEST_P(DeviceTest, I3WorkspaceGrowsWithSlotsAndNotWithExperts) {
  const Layer few(tagged(8), backend());
  const Layer many(tagged(1024), backend());
  EXPECT_LE(many.workspace_bytes(4096, 8), few.workspace_bytes(4096, 8) + 1024 * sizeof(int));
  EXPECT_LE(few.workspace_bytes(8192, 8), 2 * few.workspace_bytes(4096, 8));
  EXPECT_LE(few.workspace_bytes(4096, 8), 2 * few.workspace_bytes(4096, 4));
  for (int64_t tokens = 0; tokens < 600; ++tokens) {
    ASSERT_LE(few.workspace_bytes(tokens, 3), few.workspace_bytes(tokens + 1, 3));
  }
}

TEST_P(DeviceTest, I3ALongBatchRunsInPiecesUnderTheLimit) {
  const LayerSpec moe = random().moe(sized(kFormats[0], 48, 64), 5, ActivationKind::kSwiglu);
  LayerSpec linear = random().linear(sized(kFormats[2], 40, 128));
  linear.parts[0].experts[0].pre_quant_scale = random().gaussian(linear.inputs());
  // Pieces of 101, 101 and 99 tokens, and of 2, 2 and 1.
  for (const auto& [tokens, room] : {std::pair{301, 120}, {5, 2}}) {
    for (LayerSpec spec : {moe, linear}) {
      spec.precision = Precision::kA4;
      spec.workspace_limit = Layer(spec, backend()).workspace_bytes(room, 3);
      Inputs inputs = random_inputs(random(), spec, tokens, 3, Dtype::kBf16);
      inputs.ids_dtype = Dtype::kInt64;
      const Layer layer(spec, backend());
      EXPECT_EQ(layer.workspace_bytes(tokens, 3), spec.workspace_limit);
      EXPECT_EQ(layer.piece(Trial(layer, inputs).call()).tokens, ceil_div(tokens, 3));
      expect_reference(spec, inputs);
    }
  }
}

TEST_P(DeviceTest, I3ACallKeepsToTheWorkspaceThatItAsksFor) {
  const LayerSpec moe = random().moe(sized(kFormats[0], 144, 128), 6, ActivationKind::kSwiglu);
  for (const Dtype dtype : dtypes()) {
    for (const LayerSpec& spec : {moe, random().linear(sized(kFormats[2], 40, 128))}) {
      // The larger one's sort counts in the place of the partials.
      for (const int64_t tokens : {2, 1500}) {
        const Inputs inputs = random_inputs(random(), spec, tokens, 3, dtype);
        Reference reference(spec, inputs, 5);
        for_each_kernel(spec, inputs, [&](const Layer& layer, Trial& trial) {
          Call& call = trial.call();
          const size_t used = layer.workspace_bytes(call);
          ASSERT_LE(used, call.workspace_bytes);
          std::vector<uint8_t> spare(std::exchange(call.workspace_bytes, used) - used);
          layer.run(call);
          expect_match(reference, layer, trial);
          backend().copy(spare.data(), static_cast<uint8_t*>(call.workspace) + used, spare.size());
          EXPECT_EQ(std::ranges::count(spare, 0xFF), std::ssize(spare));
          if (used == 0) return;
          --call.workspace_bytes;
          EXPECT_ANY_THROW(layer.run(call));
        });
      }
    }
  }
}

TEST_P(DeviceTest, I3LayersShareOneWorkspace) {
  std::vector<Layer> layers;
  while (layers.size() < 48) layers.emplace_back(tagged(4, std::ssize(layers)), backend());
  const size_t bytes = layers[0].workspace_bytes(1000, 1);
  const Memory workspace = backend().allocate(bytes);
  const LayerSpec shape = tagged(1);
  std::vector<Trial> trials;
  trials.reserve(layers.size());
  for (size_t i = 0; i < layers.size(); ++i) {
    trials.emplace_back(layers[i],
                        repeat(shape, {.ids = {3}, .weights = {1}}, kBatches[i % 4], Dtype::kBf16));
    trials[i].call().workspace = workspace.get();
    trials[i].call().workspace_bytes = bytes;
  }
  for (size_t i = 0; i < layers.size(); ++i) layers[i].run(trials[i].call());
  for (int i = 0; i < 48; ++i) expect_values(trials[i].output(), 32, Dtype::kBf16, {i + 4.0});
}

}  // namespace
}  // namespace anyfp4::core
