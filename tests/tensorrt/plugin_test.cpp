// Loads the plugin library and drives it through IPluginV3, in the order that TensorRT does:
// create, configure, serialize, create again, enqueue. It needs TensorRT's headers, but not its
// library.

#include <NvInferRuntime.h>
#include <dlfcn.h>
#include <gmock/gmock.h>

#include <deque>
#include <filesystem>

#include "edge_llm.h"
#include "harness/gpu.h"
#include "layer/backend.h"

namespace anyfp4::tensorrt {
namespace {

using namespace nvinfer1;  // NOLINT(google-build-using-namespace)
using testing::HasSubstr;
using Plugin = std::unique_ptr<IPluginV3>;

const std::filesystem::path& own_folder() {
  static const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  return folder;
}

template <typename Function>
Function* symbol(const std::filesystem::path& library, const char* name) {
  void* handle = dlopen(library.c_str(), RTLD_NOW);
  core::require(handle != nullptr, "{} doesn't load", library.string());
  return reinterpret_cast<Function*>(dlsym(handle, name));
}

template <typename Function>
Function* entry_point(const char* name) {
  return symbol<Function>(own_folder() / "../../libanyfp4_tensorrt.so", name);
}

// Fields that own their bytes, as an engine's file does.
class StoredFields {
 public:
  // As the ONNX parser has them: each that the creator declares, with no data if the node lacks it.
  StoredFields(IPluginCreatorV3One& creator, const Attributes& attributes) {
    const PluginFieldCollection& declared = *creator.getFieldNames();
    for (const PluginField& field : std::span(declared.fields, declared.nbFields)) {
      if (!attributes.contains(field.name)) {
        add({field.name, nullptr, field.type, 0});
      } else if (const Value& value = attributes.at(field.name);
                 field.type == PluginFieldType::kCHAR) {
        const auto& text = std::get<std::string>(value);
        add({field.name, text.data(), field.type, static_cast<int32_t>(text.size())});
      } else if (field.type == PluginFieldType::kINT32) {
        const auto number = static_cast<int32_t>(std::get<int64_t>(value));
        add({field.name, &number, field.type, 1});
      } else {
        add({field.name, &std::get<float>(value), field.type, 1});
      }
    }
  }

  explicit StoredFields(const PluginFieldCollection& fields) {
    for (const PluginField& field : std::span(fields.fields, fields.nbFields)) add(field);
  }

  Plugin create(IPluginCreatorV3One& creator, TensorRTPhase phase) const {
    const PluginFieldCollection all{static_cast<int32_t>(fields_.size()), fields_.data()};
    return Plugin(creator.createPlugin("node", &all, phase));
  }

 private:
  void add(PluginField field) {
    const size_t width = field.type == PluginFieldType::kCHAR    ? 1
                         : field.type == PluginFieldType::kINT64 ? 8
                                                                 : 4;
    field.name = bytes_.emplace_back(field.name).c_str();
    if (field.data != nullptr) {
      field.data =
          bytes_.emplace_back(static_cast<const char*>(field.data), field.length * width).data();
    }
    fields_.push_back(field);
  }

  std::deque<std::string> bytes_;
  std::vector<PluginField> fields_;
};

// TensorRT casts without asking, too.
IPluginV3OneBuild& building(const Plugin& plugin) {
  return *static_cast<IPluginV3OneBuild*>(
      plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
}
IPluginV3OneRuntime& running(const Plugin& plugin) {
  return *static_cast<IPluginV3OneRuntime*>(
      plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

// The inputs, and then the output.
std::vector<DynamicPluginTensorDesc> describe(const std::vector<Shape>& inputs) {
  const bool moe = inputs.size() > 4;
  std::vector<DynamicPluginTensorDesc> tensors;
  for (const Shape& shape : inputs) {
    Dims dims{static_cast<int32_t>(shape.size())};
    std::copy(shape.begin(), shape.end(), dims.d);
    const size_t i = tensors.size() + (moe ? 0 : 1);
    const DataType type = i == 1                                 ? DataType::kHALF
                          : i == 2 || i == 3 || i == 5 || i == 6 ? DataType::kINT8
                                                                 : DataType::kFLOAT;
    tensors.push_back({{dims, type, TensorFormat::kLINEAR, 1}, dims, dims, dims});
  }
  tensors.push_back(tensors[moe ? 1 : 0]);
  return tensors;
}

class PluginTest : public testing::Test, public ILogger, public ILoggerFinder {
 public:
  void log(Severity /*severity*/, const char* message) noexcept override { logged += message; }
  ILogger* findLogger() override { return this; }

 protected:
  void SetUp() override { entry_point<void(ILoggerFinder*)>("setLoggerFinder")(this); }

  static IPluginCreatorV3One& creator(std::string_view name) {
    int32_t count = 0;  // NOLINT(misc-const-correctness): the call sets it
    auto* const* all = entry_point<IPluginCreatorInterface* const*(int32_t&)>("getCreators")(count);
    for (IPluginCreatorInterface* own : std::span(all, count)) {
      auto& found = static_cast<IPluginCreatorV3One&>(*own);
      if (found.getPluginName() == name) return found;
    }
    throw std::runtime_error("no such creator");
  }

  // Returns the workspace's size.
  static size_t configure(const Plugin& plugin, const std::vector<Shape>& shapes, int64_t outputs) {
    std::vector tensors = describe(shapes);
    const auto count = static_cast<int32_t>(shapes.size());
    IPluginV3OneBuild& build = building(plugin);
    EXPECT_EQ(build.getNbOutputs(), 1);
    DataType type{};
    EXPECT_EQ(build.getOutputDataTypes(&type, 1, nullptr, count), 0);
    EXPECT_EQ(type, DataType::kHALF);

    // An expression is opaque, so here it is the address of its value.
    std::vector<DimsExprs> expressions;
    for (const Shape& shape : shapes) {
      DimsExprs& own = expressions.emplace_back(DimsExprs{static_cast<int32_t>(shape.size())});
      for (int i = 0; i < own.nbDims; ++i)
        own.d[i] = reinterpret_cast<const IDimensionExpr*>(&shape[i]);
    }
    struct : IExprBuilder {
    } builder;
    DimsExprs out{};
    EXPECT_EQ(build.getOutputShapes(expressions.data(), count, nullptr, 0, &out, 1, builder), 0);
    Dims& most = tensors.back().max;
    most.d[most.nbDims - 1] = outputs;
    EXPECT_EQ(out.nbDims, most.nbDims);
    for (int i = 0; i < out.nbDims; ++i)
      EXPECT_EQ(*reinterpret_cast<const int64_t*>(out.d[i]), most.d[i]);

    for (int32_t i = 0; i <= count; ++i) {
      std::vector wrong = tensors;
      wrong[i].desc.type = DataType::kINT32;
      EXPECT_TRUE(build.supportsFormatCombination(i, tensors.data(), count, 1));
      EXPECT_FALSE(build.supportsFormatCombination(i, wrong.data(), count, 1));
    }
    EXPECT_EQ(build.configurePlugin(tensors.data(), count, &tensors.back(), 1), 0);
    return build.getWorkspaceSize(tensors.data(), count, &tensors.back(), 1);
  }

  void expect_reference(IPluginCreatorV3One& creator, const Attributes& attributes, int64_t outputs,
                        const std::vector<int64_t>& batches) {
    core::Node node(attributes);
    const Plugin parsed = StoredFields(creator, attributes).create(creator, TensorRTPhase::kBUILD);
    ASSERT_NE(parsed, nullptr) << logged;
    Plugin built(parsed->clone());
    const size_t workspace_bytes = configure(built, node.shapes({1, batches.back()}), outputs);
    const StoredFields file(*running(built).getFieldsToSerialize());
    built.reset();

    Plugin loaded = file.create(creator, TensorRTPhase::kRUNTIME);
    ASSERT_NE(loaded, nullptr) << logged;
    const Plugin attached(running(loaded).attachToContext(nullptr));
    loaded.reset();
    for (const int64_t tokens : batches) {
      std::vector<PluginTensorDesc> descs;
      for (const auto& tensor : describe(node.shapes({1, tokens}))) descs.push_back(tensor.desc);
      const auto count = static_cast<int32_t>(descs.size() - 1);
      ASSERT_EQ(running(attached).onShapeChange(descs.data(), count, &descs.back(), 1), 0);
      node.expect_reference(tokens, workspace_bytes, [&](const Buffers& buffers) {
        const auto enqueue = [&](void* stream) {
          EXPECT_EQ(
              running(attached).enqueue(descs.data(), &descs.back(), buffers.inputs, &buffers.out,
                                        buffers.workspace, static_cast<cudaStream_t>(stream)),
              0);
        };
        // Even the first call is captured, so it can neither allocate nor wait.
        if (core::gpu_backend(-1) != nullptr) return core::Graph(enqueue).replay();
        enqueue(nullptr);
      });
    }
    EXPECT_EQ(logged, "");
  }

  static Attributes moe(int hidden, int width, int experts, int top_k, int activation, int mode) {
    return {{"hidden_size", hidden},         {"moe_inter_size", width},
            {"num_experts", experts},        {"top_k", top_k},
            {"activation_type", activation}, {"routing_mode", mode},
            {"routed_scaling_factor", 5.0F}, {"io_dtype", 1}};
  }

  std::string logged;
};

TEST_F(PluginTest, Nemotron3Super) {
  if (core::gpu_backend(-1) == nullptr) GTEST_SKIP() << "needs a GPU";
  expect_reference(creator("Nvfp4MoePlugin"), moe(1024, 2688, 512, 22, 4, 1), 1024,
                   {1, 2, 9, 2048});
}

TEST_F(PluginTest, Qwen3MoeWithItsGate) {
  if (core::gpu_backend(-1) == nullptr) GTEST_SKIP() << "needs a GPU";
  expect_reference(creator("Nvfp4MoePlugin"), moe(2048, 768, 128, 8, 2, 0), 2048, {1, 2, 9, 2048});
}

TEST_F(PluginTest, Linear) {
  expect_reference(creator("Nvfp4LinearPlugin"),
                   {{"in_features", 256}, {"out_features", 384}, {"precision", "a4"}}, 384,
                   {1, 300});
}

TEST_F(PluginTest, FailuresAreLoggedAndReturned) {
  IPluginCreatorV3One& own = creator("Nvfp4MoePlugin");
  const Attributes attributes = moe(64, 64, 4, 2, 2, 0);
  EXPECT_EQ(StoredFields(own, attributes).create(own, TensorRTPhase::kRUNTIME), nullptr);
  EXPECT_THAT(logged, HasSubstr("anyfp4: node: the engine was built with another plugin"));

  const Plugin plugin = StoredFields(own, attributes).create(own, TensorRTPhase::kBUILD);
  const std::vector tensors = describe(core::Node(moe(64, 128, 4, 2, 2, 0)).shapes({3}));
  EXPECT_EQ(building(plugin).configurePlugin(tensors.data(), 11, &tensors.back(), 1), -1);
  EXPECT_THAT(logged,
              HasSubstr("fc1_qweights is [4, 256, 32], but the attributes make it [4, 128, 32]"));
  DataType type{};
  EXPECT_EQ(building(plugin).getOutputDataTypes(&type, 1, nullptr, 12), -1);
  EXPECT_THAT(logged, HasSubstr("takes 11 inputs"));
}

// NOLINTBEGIN(concurrency-mt-unsafe)
TEST_F(PluginTest, TheShimReplacesOnlyTheMoePlugin) {
  const auto init = [&](const std::string& stock) {
    setenv("ANYFP4_EDGELLM_PLUGIN", stock.c_str(), 1);
    return entry_point<bool(void*, const char*)>("initEdgellmPlugins")(static_cast<ILogger*>(this),
                                                                       "");
  };
  EXPECT_FALSE(init("/no/such.so"));
  EXPECT_THAT(logged, HasSubstr("/no/such.so"));
  EXPECT_FALSE(init("libm.so.6"));
  EXPECT_THAT(logged, HasSubstr("is not Edge-LLM's plugin library"));
  EXPECT_FALSE(init(own_folder() / "../../libanyfp4_tensorrt.so"));
  logged.clear();

  const std::filesystem::path stock = own_folder() / "libmock_edge_llm.so";
  for (int i = 0; i < 2; ++i) ASSERT_TRUE(init(stock)) << logged;
  IPluginRegistry& registry = *symbol<IPluginRegistry*()>(stock, "getPluginRegistry")();
  EXPECT_NE(registry.getCreator("AttentionPlugin", "1", ""), nullptr);
  auto& found = static_cast<IPluginCreatorV3One&>(*registry.getCreator("Nvfp4MoePlugin", "1", ""));
  EXPECT_STREQ(found.getPluginNamespace(), "");
  expect_reference(found, moe(128, 128, 6, 2, 5, 2), 128, {1, 40});
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace
}  // namespace anyfp4::tensorrt
