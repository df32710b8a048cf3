#include "plugin/creator.h"

#include <cstring>
#include <span>

#include "base/error.h"
#include "plugin/errors.h"

namespace anyfp4::tensorrt {
namespace {

using namespace nvinfer1;  // NOLINT(google-build-using-namespace)

DataType data_type(Type type) {
  constexpr std::array kTypes = {DataType::kFLOAT, DataType::kHALF, DataType::kBF16,
                                 DataType::kINT8};
  return kTypes[static_cast<size_t>(type)];
}

template <typename Desc>
std::vector<Shape> shapes_of(const Desc* descs, int32_t count, Dims Desc::*which) {
  std::vector<Shape> shapes;
  for (const Desc& desc : std::span(descs, count)) {
    shapes.emplace_back((desc.*which).d, (desc.*which).d + std::max((desc.*which).nbDims, 0));
  }
  return shapes;
}

Value value_of(const PluginField& field) {
  const auto read = [&](auto value) {
    core::require(field.length == 1, "attribute '{}' must be one number", field.name);
    std::memcpy(&value, field.data, sizeof(value));
    return value;
  };
  if (field.type == PluginFieldType::kINT32) return read(int32_t{});
  if (field.type == PluginFieldType::kINT64) return read(int64_t{});
  if (field.type == PluginFieldType::kFLOAT32) return read(float{});
  core::require(field.type == PluginFieldType::kCHAR,
                "attribute '{}' must be INT32, INT64, FLOAT32 or CHAR", field.name);
  const auto* text = static_cast<const char*>(field.data);
  return std::string(text, strnlen(text, field.length));
}

class Plugin final : public IPluginV3,
                     public IPluginV3OneCore,
                     public IPluginV3OneBuild,
                     public IPluginV3OneRuntime {
 public:
  struct State {
    const Creator* creator;
    std::string name;
    std::shared_ptr<const Operation> operation;
    int64_t most_tokens = 0;  // of any profile
  };

  explicit Plugin(State state) : state_(std::move(state)) {}

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kCORE) return static_cast<IPluginV3OneCore*>(this);
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    return static_cast<IPluginV3OneRuntime*>(this);
  }

  IPluginV3* clone() noexcept override {
    IPluginV3* copy = nullptr;
    attempt([&] { copy = std::make_unique<Plugin>(state_).release(); });
    return copy;
  }

  const char* getPluginName() const noexcept override { return state_.creator->getPluginName(); }
  const char* getPluginVersion() const noexcept override {
    return state_.creator->getPluginVersion();
  }
  const char* getPluginNamespace() const noexcept override {
    return state_.creator->getPluginNamespace();
  }

  int32_t getNbOutputs() const noexcept override { return 1; }

  int32_t getOutputDataTypes(DataType* outputs, int32_t /*output_count*/,
                             const DataType* /*inputs*/, int32_t count) const noexcept override {
    return attempt([&] {
      operation().require_inputs(count);
      outputs[0] = type_at(count);
    });
  }

  int32_t getOutputShapes(const DimsExprs* inputs, int32_t count, const DimsExprs* /*shapes*/,
                          int32_t /*shape_count*/, DimsExprs* outputs, int32_t /*output_count*/,
                          IExprBuilder& /*builder*/) noexcept override {
    return attempt([&] {
      operation().require_inputs(count);
      const DimsExprs& x = inputs[operation().x()];
      const DimsExprs& codes = inputs[operation().last_codes()];
      core::require(x.nbDims >= 2 && codes.nbDims >= 2,
                    "activations and weights must have at least two dimensions");
      outputs[0] = x;
      outputs[0].d[x.nbDims - 1] = codes.d[codes.nbDims - 2];
    });
  }

  // Shapes are left to configurePlugin(), which can say what is wrong with them.
  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors,
                                 int32_t /*count*/, int32_t /*output_count*/) noexcept override {
    const PluginTensorDesc& tensor = tensors[position].desc;
    return tensor.format == TensorFormat::kLINEAR && tensor.type == type_at(position);
  }

  int32_t configurePlugin(const DynamicPluginTensorDesc* inputs, int32_t count,
                          const DynamicPluginTensorDesc* /*outputs*/,
                          int32_t /*output_count*/) noexcept override {
    return attempt([&] {
      const int64_t tokens = most_tokens(inputs, count);
      operation().workspace_bytes(tokens);  // Too many are refused here, where that can be said.
      state_.most_tokens = tokens;
    });
  }

  size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t count,
                          const DynamicPluginTensorDesc* /*outputs*/,
                          int32_t /*output_count*/) const noexcept override {
    size_t bytes = 0;
    attempt([&] { bytes = operation().workspace_bytes(most_tokens(inputs, count)); });
    return bytes;
  }

  const PluginFieldCollection* getFieldsToSerialize() noexcept override {
    const PluginFieldCollection* collection = nullptr;
    attempt([&] { collection = fields_.hold(operation().stored(state_.most_tokens)); });
    return collection;
  }

  IPluginV3* attachToContext(IPluginResourceContext* /*context*/) noexcept override {
    return clone();
  }

  int32_t onShapeChange(const PluginTensorDesc* inputs, int32_t count,
                        const PluginTensorDesc* /*outputs*/,
                        int32_t /*output_count*/) noexcept override {
    return attempt([&] { tokens_of(inputs, count); });
  }

  int32_t enqueue(const PluginTensorDesc* descs, const PluginTensorDesc* /*output_descs*/,
                  const void* const* inputs, void* const* outputs, void* workspace,
                  cudaStream_t stream) noexcept override {
    return attempt([&] {
      const int64_t tokens = tokens_of(descs, static_cast<int32_t>(operation().inputs().size()));
      operation().run(tokens, {inputs, outputs[0], workspace, stream});
    });
  }

 private:
  const Operation& operation() const { return *state_.operation; }

  template <typename Action>
  int32_t attempt(Action action) const noexcept {
    return logging(state_.name.c_str(), action);
  }

  // The output follows the inputs.
  DataType type_at(size_t position) const {
    const std::vector<Tensor>& inputs = operation().inputs();
    return data_type(inputs[position < inputs.size() ? position : operation().x()].type);
  }

  int64_t tokens_of(const PluginTensorDesc* inputs, int32_t count) const {
    return operation().tokens_of(shapes_of(inputs, count, &PluginTensorDesc::dims));
  }

  int64_t most_tokens(const DynamicPluginTensorDesc* inputs, int32_t count) const {
    return std::max(state_.most_tokens,
                    operation().tokens_of(shapes_of(inputs, count, &DynamicPluginTensorDesc::max)));
  }

  State state_;
  Fields fields_;
};

}  // namespace

const PluginFieldCollection* Fields::hold(const Attributes& attributes) {
  attributes_ = attributes;
  fields_.clear();
  for (const auto& [name, value] : attributes_) {
    if (const auto* text = std::get_if<std::string>(&value)) {
      fields_.emplace_back(name.c_str(), text->c_str(), PluginFieldType::kCHAR,
                           static_cast<int32_t>(text->size() + 1));
    } else if (const auto* number = std::get_if<float>(&value)) {
      fields_.emplace_back(name.c_str(), number, PluginFieldType::kFLOAT32, 1);
    } else {
      fields_.emplace_back(name.c_str(), &std::get<int64_t>(value), PluginFieldType::kINT64, 1);
    }
  }
  collection_ = {static_cast<int32_t>(fields_.size()), fields_.data()};
  return &collection_;
}

const PluginFieldCollection* Fields::declare(const Attributes& attributes) {
  hold(attributes);
  for (PluginField& field : fields_) {
    field.data = nullptr;
    if (field.type == PluginFieldType::kINT64) field.type = PluginFieldType::kINT32;
  }
  return &collection_;
}

IPluginV3* Creator::createPlugin(const char* name, const PluginFieldCollection* fields,
                                 TensorRTPhase phase) noexcept {
  if (name == nullptr) name = kind_->name;
  IPluginV3* plugin = nullptr;
  logging(name, [&] {
    core::require(fields != nullptr, "it has no attributes");
    Attributes given;
    for (const PluginField& field : std::span(fields->fields, fields->nbFields)) {
      // The ONNX parser lists what a node lacks too, with no data.
      if (field.data != nullptr && field.length > 0) given[field.name] = value_of(field);
    }
    Plugin::State state{this, name, kind_->create(given, phase == TensorRTPhase::kRUNTIME)};
    plugin = std::make_unique<Plugin>(std::move(state)).release();
  });
  return plugin;
}

}  // namespace anyfp4::tensorrt
