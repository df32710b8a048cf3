// Random layers as TensorRT-Edge-LLM exports and runs them, written from its description of the
// tensors. Nothing here uses the library's index functions or its router.
#pragma once

#include <functional>

#include "harness/trial.h"
#include "operation.h"

namespace anyfp4::core {

// One projection on a device. `parts` is {up} or {gate, up}, which must share global scales.
class Exported {
 public:
  Exported(const Backend& backend, std::span<const Weight> parts);

  InPlaceWeight weight() const;

 private:
  Memory codes_;
  Memory scales_;
  Memory alpha_;
};

// With no experts, it is linear.
LayerSpec exportable(Synthetic& random, int64_t inputs, int64_t outputs, int64_t experts,
                     ActivationKind activation);

InPlaceSpec in_place_spec(const LayerSpec& spec);

// A plugin's node, with its constant inputs, on the default device.
class Node {
 public:
  explicit Node(tensorrt::Attributes attributes);

  const tensorrt::Attributes& attributes() const { return attributes_; }

  // `tokens` is x's shape without its last dimension.
  std::vector<tensorrt::Shape> shapes(const tensorrt::Shape& tokens) const;

  // Gives `run` random inputs, and compares every element of up to 48 tokens of its output.
  void expect_reference(int64_t tokens, size_t workspace_bytes,
                        const std::function<void(const tensorrt::Buffers&)>& run);

 private:
  int64_t number(const char* name, int64_t otherwise = 0) const;
  void choose_experts(std::span<const float> logits, Inputs& inputs) const;

  const Backend* backend_ = &find_backend("");
  Synthetic random_;
  tensorrt::Attributes attributes_;
  LayerSpec spec_;
  std::vector<Exported> exported_;
  std::vector<float> router_vector_;
};

}  // namespace anyfp4::core
