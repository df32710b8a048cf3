// Loads the plugin library and drives it through IPluginV3, in the order that TensorRT does:
// create, configure, serialize, create again, enqueue. The MoE plugins come from TensorRT's own
// registry, with Edge-LLM's own library loaded: `make test-tensorrt` provides both.

#include <NvInferRuntime.h>
#include <dlfcn.h>
#include <gmock/gmock.h>

#include <deque>
#include <filesystem>

#include "base/environment.h"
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

const std::string& stock_library() {
  static const std::string path = core::environment("ANYFP4_EDGELLM_PLUGIN");
  return path;
}

IPluginCreatorV3One& registered(const char* name) {
  IPluginRegistry& registry = *symbol<IPluginRegistry*()>(stock_library(), "getPluginRegistry")();
  IPluginCreatorInterface* found = registry.getCreator(name, "1", "");
  core::require(found != nullptr, "{} isn't registered", name);
  return static_cast<IPluginCreatorV3One&>(*found);
}

constexpr std::array kMoeNames = {"Nvfp4MoePlugin", "NvFP4MoEPluginGeforce"};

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
  static void SetUpTestSuite() {
    for (const char* name : {kMoeNames[0], kMoeNames[1], "AttentionPlugin"}) {
      stock.try_emplace(name, &registered(name));
    }
  }

  void SetUp() override {
    ASSERT_TRUE(start_shim(stock_library())) << logged;
    entry_point<void(ILoggerFinder*)>("setLoggerFinder")(this);
  }

  bool start_shim(const std::string& library) {
    setenv("ANYFP4_EDGELLM_PLUGIN", library.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
    return entry_point<bool(void*, const char*)>("initEdgellmPlugins")(static_cast<ILogger*>(this),
                                                                       "");
  }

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
    core::Node node(attributes, creator.getPluginName() == std::string_view(kMoeNames[1]));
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

  static inline std::map<std::string, IPluginCreatorV3One*> stock;
  std::string logged;
};

TEST_F(PluginTest, Nemotron3Super) {
  if (core::gpu_backend(-1) == nullptr) GTEST_SKIP() << "needs a GPU";
  for (const char* name : kMoeNames) {
    expect_reference(registered(name), moe(1024, 2688, 512, 22, 4, 1), 1024, {1, 2, 9, 2048});
  }
}

TEST_F(PluginTest, Qwen3MoeWithItsGate) {
  if (core::gpu_backend(-1) == nullptr) GTEST_SKIP() << "needs a GPU";
  for (const char* name : kMoeNames) {
    expect_reference(registered(name), moe(2048, 768, 128, 8, 2, 0), 2048, {1, 2, 9, 2048});
  }
}

TEST_F(PluginTest, SmallExpertsBy512AndTop22) {
  for (const char* name : kMoeNames) {
    for (const auto& [activation, mode] : {std::pair{2, 0}, {4, 1}, {5, 2}}) {
      expect_reference(registered(name), moe(128, 256, 512, 22, activation, mode), 128, {1, 20});
    }
    expect_reference(creator(name), moe(128, 128, 6, 2, 2, 0), 128, {3});
  }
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

TEST_F(PluginTest, TheShimReplacesOnlyTheMoePlugins) {
  EXPECT_EQ(&registered("AttentionPlugin"), stock["AttentionPlugin"]);
  const auto declared = [](IPluginCreatorV3One& own) {
    std::vector<std::pair<std::string, PluginFieldType>> fields;
    const PluginFieldCollection& all = *own.getFieldNames();
    for (const PluginField& field : std::span(all.fields, all.nbFields)) {
      fields.emplace_back(field.name, field.type);
    }
    return fields;
  };
  for (const char* name : kMoeNames) {
    EXPECT_NE(&registered(name), stock[name]);
    EXPECT_STREQ(registered(name).getPluginNamespace(), "");
    EXPECT_THAT(declared(registered(name)), testing::IsSupersetOf(declared(*stock[name])));
  }
}

// Each would run in a workspace that was sized for the other.
TEST_F(PluginTest, NeitherLoadsTheOthersEngine) {
  const Attributes attributes = moe(256, 128, 128, 8, 2, 0);
  for (const char* name : kMoeNames) {
    IPluginCreatorV3One& ours = registered(name);
    const StoredFields node(ours, attributes);
    const Plugin built = node.create(ours, TensorRTPhase::kBUILD);
    const StoredFields our_engine(*running(built).getFieldsToSerialize());
    EXPECT_EQ(our_engine.create(*stock[name], TensorRTPhase::kRUNTIME), nullptr);

    Attributes complete = attributes;
    complete.merge(Attributes{{"n_group", 1},
                              {"topk_group", 1},
                              {"norm_topk_prob", 1},
                              {"backend", 0},
                              {"max_routed_rows", 0}});
    const Plugin theirs =
        StoredFields(*stock[name], complete).create(*stock[name], TensorRTPhase::kBUILD);
    ASSERT_NE(theirs, nullptr);
    const StoredFields their_engine(*running(theirs).getFieldsToSerialize());
    logged.clear();
    EXPECT_EQ(their_engine.create(ours, TensorRTPhase::kRUNTIME), nullptr);
    EXPECT_THAT(logged, HasSubstr("built with another plugin"));
  }
}

TEST_F(PluginTest, TheShimSaysWhyItCannotStart) {
  for (const auto& [library, cause] :
       {std::pair{std::string(), "set ANYFP4_EDGELLM_PLUGIN"},
        {"/no/such.so", "/no/such.so"},
        {"libm.so.6", "is not Edge-LLM's plugin library"},
        {own_folder() / "../../libanyfp4_tensorrt.so", "is not Edge-LLM's plugin library"}}) {
    logged.clear();
    EXPECT_FALSE(start_shim(library));
    EXPECT_THAT(logged, HasSubstr(cause));
  }
}

}  // namespace
}  // namespace anyfp4::tensorrt
