// Makes an IPluginV3 of an operation.
#pragma once

#include <NvInferRuntime.h>

#include "operation.h"

namespace anyfp4::tensorrt {

// Attributes as TensorRT takes them. It points into itself, and so stays where it is.
class Fields {
 public:
  Fields() = default;
  Fields(const Fields&) = delete;
  Fields& operator=(const Fields&) = delete;
  ~Fields() = default;

  // Names and types alone. Integers are INT32, as Edge-LLM's are.
  const nvinfer1::PluginFieldCollection* declare(const Attributes& attributes);
  const nvinfer1::PluginFieldCollection* hold(const Attributes& attributes);

 private:
  Attributes attributes_;
  std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection collection_{};
};

class Creator final : public nvinfer1::IPluginCreatorV3One {
 public:
  Creator(const OperationKind& kind, const char* space)
      : kind_(&kind), space_(space), names_(fields_.declare(kind.defaults)) {}

  const char* getPluginName() const noexcept override { return kind_->name; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return space_; }
  const nvinfer1::PluginFieldCollection* getFieldNames() noexcept override { return names_; }

  nvinfer1::IPluginV3* createPlugin(const char* name, const nvinfer1::PluginFieldCollection* fields,
                                    nvinfer1::TensorRTPhase phase) noexcept override;

 private:
  const OperationKind* kind_;
  const char* space_;
  Fields fields_;
  const nvinfer1::PluginFieldCollection* names_;
};

}  // namespace anyfp4::tensorrt
