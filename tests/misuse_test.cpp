// The C API with null pointers, without memory, and from many threads.

#include <gmock/gmock.h>

#include <array>
#include <cstdlib>
#include <thread>

#include "anyfp4/anyfp4.hpp"

namespace {

// The library's allocations come here too. Only the thread that asks is counted or made to fail.
thread_local int64_t live_blocks = 0;
thread_local int64_t allocations_until_failure = -1;

void* allocate(size_t bytes, size_t alignment) {
  void* block = nullptr;
  if (allocations_until_failure-- == 0 || posix_memalign(&block, alignment, bytes) != 0) {
    throw std::bad_alloc();
  }
  ++live_blocks;
  return block;
}

void release(void* block) {
  live_blocks -= block != nullptr ? 1 : 0;
  std::free(block);
}

}  // namespace

void* operator new(size_t bytes) { return allocate(bytes, alignof(max_align_t)); }
void* operator new(size_t bytes, std::align_val_t alignment) {
  return allocate(bytes, std::max(static_cast<size_t>(alignment), alignof(max_align_t)));
}
void operator delete(void* block) noexcept { release(block); }
void operator delete(void* block, size_t /*bytes*/) noexcept { release(block); }
void operator delete(void* block, std::align_val_t /*alignment*/) noexcept { release(block); }

namespace anyfp4 {
namespace {

using testing::Each;
using testing::HasSubstr;

constexpr const char* kFolder = FIXTURES "/qwen3moe-modelopt-nvfp4";
constexpr const char* kExperts = "model.layers.0.mlp.experts";

LayerOptions on_cpu() {
  LayerOptions options;
  options.device = "cpu";
  return options;
}

// One token of ones through experts 0 and 1.
struct Token {
  explicit Token(const Layer& layer)
      : x(layer.info().inputs, 1),
        out(layer.info().outputs),
        workspace(layer.workspace_bytes(1, 2)) {
    call.tokens = 1;
    call.dtype = call.weights_dtype = ANYFP4_FP32;
    call.x = call.expert_weights = x.data();
    call.out = out.data();
    call.workspace = workspace.data();
    call.workspace_bytes = workspace.size();
    call.top_k = 2;
    call.expert_ids = ids.data();
    call.ids_dtype = ANYFP4_INT32;
  }

  std::vector<float> x;
  std::vector<float> out;
  std::vector<uint8_t> workspace;
  std::array<int32_t, 2> ids = {0, 1};
  Call call;
};

TEST(Misuse, EveryPointerMayBeNull) {
  const Checkpoint checkpoint(kFolder);
  const Layer layer = checkpoint.moe(kExperts, on_cpu());
  const Token token(layer);
  const auto refused = [](anyfp4_status status, const char* name) {
    EXPECT_EQ(status, ANYFP4_INVALID_ARGUMENT) << name;
    EXPECT_EQ(anyfp4_last_error(), std::string(name) + " must not be null");
  };
  const auto refused_layer = [&](auto create, const char* name) {
    auto* made = const_cast<anyfp4_layer*>(layer.handle());
    refused(create(&made), name);
    EXPECT_EQ(made, nullptr) << name;
    refused(create(nullptr), "layer");
  };
  const anyfp4_weight* no_weight = nullptr;
  const char* no_name = nullptr;
  const anyfp4_checkpoint* open = checkpoint.handle();
  refused_layer([&](auto to) { return anyfp4_linear_create(nullptr, 1, nullptr, to); }, "weights");
  refused_layer([&](auto to) { return anyfp4_linear_create(&no_weight, 1, nullptr, to); },
                "weight");
  refused_layer([&](auto to) { return anyfp4_moe_create({}, {}, {}, {}, {}, to); }, "down");
  refused_layer([&](auto to) { return anyfp4_in_place_create({}, {}, {}, to); }, "shape");
  refused_layer([&](auto to) { return anyfp4_checkpoint_moe({}, kExperts, {}, to); }, "checkpoint");
  refused_layer([&](auto to) { return anyfp4_checkpoint_moe(open, nullptr, {}, to); }, "name");
  refused_layer([&](auto to) { return anyfp4_checkpoint_linear(open, {}, 1, {}, to); }, "names");
  refused_layer([&](auto to) { return anyfp4_checkpoint_linear(open, &no_name, 1, {}, to); },
                "a name");

  LayerInfo info;
  size_t bytes = 0;
  const char* json = nullptr;
  anyfp4_checkpoint* other = nullptr;
  PlanOptions for_cpu;
  for_cpu.gpu = "cpu";
  refused(anyfp4_layer_get_info(nullptr, &info), "layer");
  refused(anyfp4_layer_get_info(layer.handle(), nullptr), "info");
  refused(anyfp4_layer_call_workspace_bytes(layer.handle(), nullptr, &bytes), "call");
  refused(anyfp4_layer_workspace_bytes(nullptr, 1, 1, &bytes), "layer");
  refused(anyfp4_layer_workspace_bytes(layer.handle(), 1, 1, nullptr), "bytes");
  refused(anyfp4_layer_run(nullptr, &token.call), "layer");
  refused(anyfp4_layer_run(layer.handle(), nullptr), "call");
  refused(anyfp4_layer_plan(layer.handle(), &token.call, nullptr), "json");
  refused(anyfp4_route(nullptr), "call");
  refused(anyfp4_router_logits(nullptr), "call");
  refused(anyfp4_checkpoint_open(nullptr, &other), "folder");
  refused(anyfp4_checkpoint_open(kFolder, nullptr), "checkpoint");
  refused(anyfp4_checkpoint_describe(nullptr, &json), "checkpoint");
  refused(anyfp4_checkpoint_describe(open, nullptr), "json");
  refused(anyfp4_plan_model(nullptr, &for_cpu, &json), "folder");
  for (const auto& [array, name] : {std::pair{&anyfp4_call::expert_ids, "expert_ids"},
                                    {&anyfp4_call::expert_weights, "expert_weights"}}) {
    Call call = token.call;
    call.*array = nullptr;
    refused(anyfp4_layer_run(layer.handle(), &call), name);
  }
  anyfp4_layer_destroy(nullptr);
  anyfp4_checkpoint_close(nullptr);
  EXPECT_THAT(token.out, Each(0));
}

TEST(Misuse, ALinearLayerTakesNoAdapter) {
  const Layer layer = Checkpoint(kFolder).linear({"model.layers.0.self_attn.q_proj"}, on_cpu());
  Token token(layer);
  const std::vector<float> addend(token.out.size());
  token.call.addend = addend.data();
  EXPECT_EQ(anyfp4_layer_run(layer.handle(), &token.call), ANYFP4_INVALID_ARGUMENT);
  EXPECT_THAT(anyfp4_last_error(), HasSubstr("only an MoE layer takes an addend"));
}

TEST(Misuse, SizesThatOverflowAreRefused) {
  const Layer layer = Checkpoint(kFolder).moe(kExperts, on_cpu());
  const Token token(layer);
  for (const int64_t huge : {INT64_MAX, INT64_MIN, int64_t{1} << 62}) {
    size_t bytes = 0;
    EXPECT_EQ(anyfp4_layer_workspace_bytes(layer.handle(), huge, 2, &bytes),
              ANYFP4_INVALID_ARGUMENT);
    EXPECT_EQ(anyfp4_layer_workspace_bytes(layer.handle(), 2, huge, &bytes),
              ANYFP4_INVALID_ARGUMENT);
    for (const auto size : {&anyfp4_call::tokens, &anyfp4_call::top_k, &anyfp4_call::x_stride,
                            &anyfp4_call::out_stride}) {
      Call call = token.call;
      call.*size = huge;
      EXPECT_EQ(anyfp4_layer_run(layer.handle(), &call), ANYFP4_INVALID_ARGUMENT);
    }
  }
  EXPECT_THAT(token.out, Each(0));
}

TEST(Misuse, AnyAllocationMayFailWhileALayerIsMade) {
  // With a slash at its end; see base/paths.h.
  setenv("ANYFP4_CACHE_DIR", "/no/such/cache/", 1);  // NOLINT(concurrency-mt-unsafe)
  const Checkpoint checkpoint(kFolder);
  const LayerOptions options = on_cpu();
  const Layer first = checkpoint.moe(kExperts, options);
  anyfp4_route(nullptr);  // The thread's message takes its memory now.
  anyfp4_layer* handle = nullptr;
  int64_t allowed = 0;
  for (; handle == nullptr; ++allowed) {
    const int64_t before = live_blocks;
    allocations_until_failure = allowed;
    const anyfp4_status status =
        anyfp4_checkpoint_moe(checkpoint.handle(), kExperts, &options, &handle);
    allocations_until_failure = -1;
    if (status == ANYFP4_OK) continue;
    ASSERT_EQ(status, ANYFP4_OUT_OF_MEMORY) << allowed << ": " << anyfp4_last_error();
    ASSERT_EQ(live_blocks, before) << allowed;
  }
  EXPECT_GT(allowed, 10);
  unsetenv("ANYFP4_CACHE_DIR");  // NOLINT(concurrency-mt-unsafe)

  const Layer last(handle);
  const Token expected(first);
  const Token token(last);
  first.run(expected.call);
  allocations_until_failure = 0;  // A call allocates nothing.
  const anyfp4_status status = anyfp4_layer_run(handle, &token.call);
  allocations_until_failure = -1;
  EXPECT_EQ(status, ANYFP4_OK);
  EXPECT_EQ(token.out, expected.out);
}

TEST(Misuse, ThreadsShareLayersAndCheckpointsButNotErrors) {
  const Checkpoint checkpoint(kFolder);
  const Layer shared = checkpoint.moe(kExperts, on_cpu());
  const Token expected(shared);
  shared.run(expected.call);
  const std::string description = checkpoint.describe();
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, name = "nowhere " + std::to_string(thread)] {
      for (int round = 0; round < 25; ++round) {
        const Layer own = checkpoint.moe(kExperts, on_cpu());
        anyfp4_layer* none = nullptr;
        anyfp4_checkpoint_moe(checkpoint.handle(), name.c_str(), nullptr, &none);
        for (const Layer* layer : {&shared, &own}) {
          const Token token(*layer);
          layer->run(token.call);
          EXPECT_EQ(token.out, expected.out);
        }
        EXPECT_EQ(checkpoint.describe(), description);
        EXPECT_THAT(anyfp4_last_error(), HasSubstr(name));
      }
    });
  }
}

}  // namespace
}  // namespace anyfp4
